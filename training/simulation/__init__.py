"""The clients of a simulation, held as arrays so that thousands of them cost little."""
