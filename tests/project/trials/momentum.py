from tests.problems import bowls, position, train

# The gradients are −4, −3 and −2, and from round 2 on a quarter of the last step's −4 is added.
one, momentum = {"p": ("a", [[4]])}, {"name": "client-momentum", "beta": 0.25}
for rounds, end in ((2, 2), (3, 2.75)):
    experiment = bowls(one, rounds=rounds, local={"steps": 1, "lr": 0.25}, strategy=momentum)
    run = train(experiment, "with-momentum", resume=rounds == 3)
    assert position(run.model) == [end] and not run.summary["warnings"]
