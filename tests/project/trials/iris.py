from tests.problems import figure, train

run = train(rounds=20, data={"source": "iris", "clients": 2})
assert figure(run.summary, "species") > 0.9
