const slider = document.getElementById("trade-off");
const panels = document.querySelectorAll(".stop");
const dots = document.querySelectorAll(".plane circle");

function show() {
  panels.forEach((panel, at) => { panel.hidden = at !== slider.valueAsNumber; });
  dots.forEach((dot, at) => dot.classList.toggle("chosen", at === slider.valueAsNumber));
}

slider.addEventListener("input", show);
dots.forEach((dot, at) => dot.addEventListener("click", () => { slider.value = at; show(); }));
show();
