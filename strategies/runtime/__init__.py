"""What carries an algorithm's rounds to real clients: joining, exchanges and checks."""
