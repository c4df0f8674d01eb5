import numpy as np

import fedpareto
from tests.problems import clinic, patients

files = {name: patients(200, at) for at, name in enumerate("abc")}
raw = np.array([row[:2] for rows in files.values() for row in rows[1:]], float)
x = (raw - [55, 2.5]) / [35, 2.5]
data = {
    "features": ["age", "dose"],
    "categorical": [],
    "ranges": {"age": [20, 90], "dose": [0, 5]},
    "categories": {"sick": ["no", "yes"]},
    "test_fraction": 0.0,
}


def error_of_gram(privacy, backend="memory"):
    settings = {"model": {"name": "linear"}, "objectives": {"sick": "binary"}, "privacy": privacy}
    run = fedpareto.run(clinic(files, data, **settings), backend=backend, quiet=True)
    return np.array(run.summary["statistics"]["gram"]) - x.T @ x


assert abs(error_of_gram(None)).max() < 1e-4
assert abs(error_of_gram({"secure_sum": True})).max() < 1e-4
assert abs(error_of_gram({"secure_sum": True}, "grpc")).max() < 1e-4

# ε = 3 is μ = 0.719. Each of three sites adds noise for a quarter of μ², at a sensitivity of 2.
deviation = 3**0.5 * 2 / (0.719 * 0.25**0.5)
noise = {"epsilon": 3.0, "rows": 200, "noise_from_seed": True}
alone, masked = error_of_gram(noise), error_of_gram(noise | {"secure_sum": True})
assert 0.2 * deviation < np.sqrt((alone**2).mean()) < 2.5 * deviation
assert abs(alone - masked).max() < 1e-6
