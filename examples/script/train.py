"""A script that has never heard of Rungway. The spec's patterns read what it prints."""

import argparse

from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser()
parser.add_argument("--alpha", type=float, default=1e-4)
parser.add_argument("--epochs", type=int, default=9)
options = parser.parse_args()

x_train, x_val, y_train, y_val = train_test_split(*load_digits(return_X_y=True), random_state=0)
model = SGDClassifier(alpha=options.alpha, random_state=0)
for epoch in range(options.epochs):
    model.partial_fit(x_train / 16, y_train, classes=range(10))
    print(f"epoch {epoch}: train {model.score(x_train / 16, y_train):.1%}")
    print(f"  validation accuracy: {model.score(x_val / 16, y_val):.4f}")
