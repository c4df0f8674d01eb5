"""What secure sums cost in time."""

from fedpareto import Experiment
from fedpareto.core.settings.export import changed

from .measuring import round_seconds


def secure_sums():
    plain = Experiment(data={"clients": 10}, model={"hidden": [930, 930]}, local={"steps": 10})
    masked = changed(plain, privacy={"secure_sum": True})
    bare, hidden = (round_seconds(experiment, 8, "grpc") for experiment in (plain, masked))
    print("\nms per round over gRPC, 10 sites, 2 objectives, a million parameters, K = 10")
    print(f"plain {1e3 * bare:,.0f}, masked {1e3 * hidden:,.0f}: {hidden / bare:.2f} times")
