import numpy as np
from sklearn.datasets import load_wine


def wines(params):
    """Return the UCI wine data, which comes with scikit-learn, as a pandas frame."""
    data = load_wine(as_frame=True)
    frame = np.log(data.data) if params["logarithms"] else data.data
    return frame.assign(cultivar=data.target_names[data.target])
