"""Cross-validate a recurrent model of the letters of words, which are padded to one length. Needs flax.

The words are those of the documentation in Python's own library.
"""

import re
from pydoc_data.topics import topics

import numpy as np
import optax
from flax import nnx
from jax.tree_util import Partial

import jaxrisk
from jaxrisk import learners, losses, plans

LETTERS, LONGEST = 27, 12  # 0 marks the start and the end of a word.


class Speller(nnx.Module):
    def __init__(self, rngs, width=32):
        self.embed, self.head = nnx.Embed(LETTERS, width, rngs=rngs), nnx.Linear(width, LETTERS, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(width, width, rngs=rngs))

    def __call__(self, letters):
        return self.head(self.rnn(self.embed(letters)))


def words(count):
    """Each letter's predecessor, and the letter. A negative label is padding, which the loss leaves out."""
    found = sorted(set(re.findall(rf"\b[a-z]{{2,{LONGEST - 1}}}\b", " ".join(topics.values()))))
    chosen = np.random.default_rng(0).permutation(found)[:count]
    y = np.array([[ord(letter) - 96 for letter in word] + [0] + [-1] * (LONGEST - 1 - len(word)) for word in chosen])
    return np.pad(y[:, :-1].clip(0), [(0, 0), (1, 0)]), y


def main(count=2000, folds=5, epochs=100):
    x, y = words(count)
    learner = learners.gradient_descent(
        lambda key, letters: Speller(nnx.Rngs(key)),
        lambda speller, letters: speller(letters),
        loss=losses.log_loss,
        optimizer=Partial(optax.adam, 1e-2),
        epochs=epochs,
        batch_size=64,
        early_stopping=learners.EarlyStopping(patience=3),
    )
    # A row's loss is the mean over its tokens, so with these weights each token counts once.
    lengths = (y >= 0).sum(axis=1)
    result = jaxrisk.cross_validate(0, learner, x, y, loss=losses.log_loss, plan=plans.KFold(folds), weight=lengths)
    print(f"The perplexity of a letter in a new word is {np.exp(result.risk):.1f}. Guessing gives {LETTERS}.")
    return result


if __name__ == "__main__":
    main()
