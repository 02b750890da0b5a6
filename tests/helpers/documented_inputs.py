"""Small stand-ins for the input files that the documentation names."""

import importlib.util
from pathlib import Path

import numpy as np
import pandas as pd

HAS_H5PY = importlib.util.find_spec("h5py") is not None


def write_table(path):
    random, row_count = np.random.default_rng(len(path.name)), 300
    income = random.lognormal(1, 0.5, row_count)
    frame = pd.DataFrame(
        {
            "median_income": income,
            "price": income * random.lognormal(11, 0.2, row_count),
            "age": random.integers(1, 50, row_count),
            "ocean_proximity": random.choice(["inland", "coast"], row_count),
        }
    )
    frame.to_csv(path, index=False)


def write_maf_archive(directory):
    """The five density benchmarks, with the real files' layouts and 40 rows each."""
    random = np.random.default_rng(0)
    for name in ("power", "gas", "hepmass", "miniboone", "BSDS300"):
        (directory / name).mkdir(parents=True)
    np.save(directory / "power/data.npy", random.normal(size=(40, 8)))
    np.save(directory / "miniboone/data.npy", random.normal(size=(40, 43)))
    gas = pd.DataFrame(random.normal(size=(40, 11)), columns=["Time", "Meth", "Eth", *"abcdefgh"])
    gas.to_pickle(directory / "gas/ethylene_CO.pickle")
    for split, extra_name in (("train", ""), ("test", ",mass")):
        rows = np.c_[np.ones(40), random.normal(size=(40, 22))]
        header = "# label," + ",".join(f"f{index}" for index in range(21)) + extra_name
        path = directory / f"hepmass/1000_{split}.csv"
        np.savetxt(path, rows, delimiter=",", header=header, comments="")
    if HAS_H5PY:
        import h5py

        with h5py.File(directory / "BSDS300/BSDS300.hdf5", "w") as file:
            for split in ("train", "validation", "test"):
                file[split] = random.normal(size=(4, 63))


def write_mnist(directory):
    directory.mkdir(parents=True)
    images = np.random.default_rng(0).integers(0, 256, (320, 28, 28), np.uint8)
    np.savez(directory / "mnist.npz", x_train=images[:300], x_test=images[300:])


WRITERS = {
    **dict.fromkeys(
        ["table.csv", "data.csv", "housing.csv", "new.csv", "before.csv", "after.csv"], write_table
    ),
    "path/to/maf": write_maf_archive,
    "path/to/mnist": write_mnist,
}


def write_inputs(source):
    """Writes, under the working directory, each missing input that `source` names."""
    for name, write in WRITERS.items():
        if name in source and not Path(name).exists():
            write(Path(name))
