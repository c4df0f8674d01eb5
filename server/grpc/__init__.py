"""The gRPC transport: a Flower Grid whose clients dial in."""
