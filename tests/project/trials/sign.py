from tests.problems import bowls, position, train

two = {"p": ("a", [[2, 0]]), "q": ("b", [[0, -4]])}  # the losses are 2 and 8

run = train(bowls(two, rounds=2, personal={}, strategy={"name": "sign", "stride": 0.25}))
assert position(run.model) == [0.5, -0.5] and run.summary["personal"]
