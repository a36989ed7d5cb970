"""Trains a digit classifier that is too large for any one worker, with its weights and Adam's moments split.

The model's code is that of one device. With `--workers 1` the first step is refused, because it does not fit.

    python examples/split_model.py [--workers N] [--width N] [--memory-limit MIB] [--steps N]

The data is scikit-learn's copy of the UCI set of handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import eagerly as eg

BATCH, TESTED = 128, 300


def predict(weights, x):
    for layer in weights[:-1]:
        x = eg.nn.relu(x @ layer)
    return x @ weights[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--width", type=int, default=5000)
    parser.add_argument("--memory-limit", type=int, default=300, help="for each worker, in MiB")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    images, rng = (images / 16 - 0.3).astype(np.float32), np.random.default_rng(0)

    with eg.LocalCluster(args.workers, memory_limit=args.memory_limit << 20) as cluster, eg.connect(cluster) as ctx:
        mesh = eg.Mesh(ctx.tasks("worker"))
        # Each worker draws its own part of a large matrix. No process ever holds the whole.
        shapes = [(64, args.width), (args.width, args.width), (args.width, 10)]
        weights = [
            eg.Variable(eg.random.normal(shape, std=shape[0] ** -0.5, seed=seed, device=mesh))
            for seed, shape in enumerate(shapes)
        ]
        optimizer = eg.optim.Adam(weights, 3e-4)
        print(f"weights, gradients and moments take {sum(w.nbytes for w in weights) * 4 >> 20} MiB")
        print(weights[1])

        for step in range(args.steps):
            chosen = rng.integers(TESTED, len(images), BATCH)
            with eg.GradientTape() as tape:
                loss = eg.mean(eg.nn.cross_entropy(predict(weights, mesh.shard(images[chosen])), labels[chosen]))
            optimizer.apply(tape.gradient(loss, weights))
            print(f"step {step}: loss {loss:.3f}")

        guesses = eg.argmax(predict(weights, mesh.shard(images[:TESTED])), axis=1)
        print(f"accuracy {eg.mean(guesses == labels[:TESTED]):.0%}")
        print(f"spilled {sum(each['spilled_bytes'] for each in ctx.stats().values())} bytes")


if __name__ == "__main__":
    main()
