"""Local steps, taken alone or in stacks.

A lane is one copy of the model that a client trains in a round, with its own batches and loss. A
stack is several lanes that train in one batched computation.
"""
