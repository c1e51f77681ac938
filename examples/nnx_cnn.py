"""Cross-validate a Flax NNX network with convolutions, BatchNorm and dropout on digits. Needs flax and scikit-learn."""

import optax
from flax import nnx
from jax.tree_util import Partial
from sklearn.datasets import load_digits

import jaxrisk
from jaxrisk import learners, losses, plans


class Network(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(1, 16, (3, 3), rngs=rngs), nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(4 * 4 * 16, 10, rngs=rngs)

    def __call__(self, images):
        x = nnx.avg_pool(nnx.relu(self.norm(self.conv(images))), (2, 2), (2, 2))
        return self.head(self.dropout(x.reshape(len(x), -1)))


def main(rows=1797, folds=5, epochs=100):
    x, y = load_digits(return_X_y=True)
    learner = learners.gradient_descent(
        lambda key, images: Network(nnx.Rngs(key)),
        lambda network, images: network(images),
        loss=losses.log_loss,
        optimizer=Partial(optax.adamw, 1e-2),
        epochs=epochs,
        batch_size=64,
        early_stopping=learners.EarlyStopping(patience=5),
        history=True,
    )
    images = x[:rows].reshape(-1, 8, 8, 1) / 16
    result = jaxrisk.cross_validate(0, learner, images, y[:rows], loss=losses.zero_one, plan=plans.KFold(folds))
    print(result)
    print("Best epoch of each fold:", result.replicates.info["best_epoch"])
    return result


if __name__ == "__main__":
    main()
