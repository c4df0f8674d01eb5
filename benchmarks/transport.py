"""What a round costs on the wire, with a model so small that training takes no time."""

from fedpareto import Experiment

from .measuring import round_seconds

SMALL = Experiment(data={"clients": 2}, local={"steps": 1})


def main():
    memory, grpc = round_seconds(SMALL, 100), round_seconds(SMALL, 100, "grpc")
    superlink = round_seconds(SMALL, 5, "flower")
    print("\nms per round, 2 clients, 2 objectives, 9,684 parameters")
    for label, seconds in (("memory", memory), ("grpc, TLS", grpc), ("SuperLink", superlink)):
        print(f"{label:20}{1e3 * seconds:10.1f}")
    print(f"SuperLink's round takes {superlink / grpc:.0f} times as long as grpc's")
