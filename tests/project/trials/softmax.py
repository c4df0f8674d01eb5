import math

from tests.problems import bowls, train

two = {"p": ("a", [[2, 0]]), "q": ("b", [[0, -4]])}  # the losses are 2 and 8

run = train(bowls(two, strategy={"rule": "softmax", "temperature": 6}))
assert math.isclose(run.summary["weights"]["a"], 1 / (1 + math.e)) and not run.summary["warnings"]
run = train(bowls(two, strategy={"temperature": 6}))
assert run.summary["warnings"] == ["strategy.temperature has no effect with rule min-norm."]
