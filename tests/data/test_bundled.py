import numpy as np
import pytest

from fedpareto.data.bundled import read_bundled
from fedpareto.data.sample import DIAGNOSES, MEANS


@pytest.mark.slow
def test_scikit_learns_files_are_read_as_it_reads_them():
    from sklearn.datasets import load_breast_cancer, load_digits

    np.testing.assert_equal(read_bundled("digits.csv.gz"), load_digits(return_X_y=True))
    cancer = load_breast_cancer()
    np.testing.assert_equal(read_bundled("breast_cancer.csv", 1), (cancer.data, cancer.target))
    assert list(cancer.target_names) == list(DIAGNOSES)
    names = [name.replace(" ", "_") for name in cancer.feature_names]
    assert names[:10] + names[20:] == [f"{kind}_{n}" for kind in ("mean", "worst") for n in MEANS]
