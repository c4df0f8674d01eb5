import pytest

from fedpareto.training.engine import trainer


@pytest.fixture
def stacks(monkeypatch):
    """The sizes of the stacks that real training ran to their end."""
    sizes, run = [], trainer.run_stacked

    def counted(runtime, stack, **more):
        trained = run(runtime, stack, **more)
        sizes.append(len(stack))
        return trained

    monkeypatch.setattr(trainer, "run_stacked", counted)
    return sizes
