"""An ordinary ClientApp. It imports nothing of fedpareto."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from task import Net, labels_of, load_data
from torch.nn.functional import cross_entropy

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config, model = message.content["config"], Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    batches, _ = load_data(context)
    optimizer, total = torch.optim.SGD(model.parameters(), lr=config["lr"]), 0.0
    torch.manual_seed(config["server-round"])
    for images, digits in batches:
        outputs, labels = model(images), labels_of(digits)
        loss = cross_entropy(outputs[config["objective"]], labels[config["objective"]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    metrics = MetricRecord({"num-examples": len(batches.dataset), "loss": total / len(batches)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model = Net().eval()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    images, digits = load_data(context)[1].tensors
    with torch.no_grad():
        outputs = model(images)
    metrics = MetricRecord({"num-examples": len(digits)})
    for name, labels in labels_of(digits).items():
        metrics[f"accuracy/{name}"] = (outputs[name].argmax(1) == labels).float().mean().item()
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
