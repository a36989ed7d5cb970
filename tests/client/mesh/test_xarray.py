"""xarray, unchanged, with a mesh tensor as its data."""

import inspect

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import eagerly as eg
from eagerly._distributed.mesh import splits

_rng = np.random.default_rng(0)
VALUES = np.where(_rng.random((400, 8, 12)) < 0.05, np.nan, _rng.normal(size=(400, 8, 12)))
COORDS = {"time": pd.date_range("2020-01-01", periods=400), "lat": np.linspace(-70, 70, 8), "lon": np.arange(12) * 30}


def assigned(a):
    a = a.copy()
    a.loc[{"lon": 60}] = 0
    a += 1
    return a


PROGRAMS = [
    lambda a: np.sqrt(abs(a)) * a.lat - a.isel(time=0) / 2,
    lambda a: (a - a.mean("time")) / a.std("time", ddof=1),
    lambda a: a.sum("lon") + a.max("lon") - a.min("lon") + a.var("lon") + a.prod("lon") + a.count("lon"),
    lambda a: a.sum("time", min_count=380),
    lambda a: a.mean("lat", skipna=False) + a.std("lat", skipna=False) + a.median("lat", skipna=False),
    lambda a: a.median("time"),
    lambda a: a.quantile([0.1, 0.9], "time"),
    lambda a: a.quantile(0.5, "lon", skipna=False),
    lambda a: a.argmax("time"),
    lambda a: a.cumsum("time") + a.cumsum("lon", skipna=False),
    lambda a: (a > 0).mean("time"),
    lambda a: (a > 2).any("lon"),
    lambda a: a.where(a > 0).fillna(-1).clip(max=1).round(2),
    lambda a: xr.where(a.lat > 0, a, 0),
    lambda a: a.groupby("time.month").mean(),
    lambda a: a.groupby("time.season").std(),
    lambda a: a.groupby("time.month") - a.groupby("time.month").mean(),
    lambda a: a.groupby("time.year").map(lambda year: year - year.max("time")),
    lambda a: a.groupby_bins("lat", [-90, 0, 90]).sum(),
    lambda a: a.resample(time="MS").max(),
    lambda a: a.resample(time="QS").first(skipna=False),
    lambda a: a.rolling(time=30, center=True, min_periods=5).mean(),
    lambda a: a.rolling(time=5).std() + a.rolling(time=3).max(),
    lambda a: a.rolling(time=3, lon=2).sum(),
    lambda a: a.coarsen(time=7, boundary="trim").mean(),
    lambda a: a.weighted(np.cos(np.deg2rad(a.lat))).mean(("lat", "lon")),
    lambda a: a.weighted(np.cos(np.deg2rad(a.lat))).std("lat"),
    lambda a: a.sel(time="2020-03").isel(lat=[5, 1]),
    lambda a: a.shift(time=2) + a.roll(time=5) + a.diff("time"),
    lambda a: a.differentiate("lat").integrate("lon"),
    lambda a: a.pad(time=2, mode="edge").transpose("lon", ...),
    lambda a: a.stack(cell=("lat", "lon")).unstack(),
    lambda a: xr.concat([a, a * 2], "member").sortby("lat", ascending=False),
    lambda a: a.reindex(time=pd.date_range("2019-12-25", periods=300)),
    lambda a: xr.corr(a, a.isel(lon=0, drop=True) + a, "time"),
    lambda a: xr.dot(a.fillna(0), a.lat),
    lambda a: xr.Dataset({"x": a, "y": a**2}).mean("lon").to_dataarray(),
    lambda a: a.astype("float32").fillna(0).mean("time"),
    lambda a: xr.zeros_like(a) + a.isin([0.0]),
    lambda a: np.mean(a > 0, axis=0) + np.std(a > 0, axis=0) + np.any((a > 1) * (a < 2), axis=0),
    assigned,
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda each: inspect.getsource(each).strip().splitlines()[0][:70])
def test_the_result_is_numpys_and_the_data_stays_on_the_mesh(program, module_ctx, monkeypatch):
    monkeypatch.setattr(splits, "SPLIT_FROM", VALUES.nbytes // 16)
    monkeypatch.setattr(splits, "GATHER_LIMIT", VALUES.nbytes // 4)
    mesh, fetched = eg.Mesh(module_ctx.tasks("worker")), []
    array = xr.DataArray(mesh.shard(VALUES), COORDS)
    backend = type(array.data._value.backend)
    with monkeypatch.context() as patch:
        download = backend.download
        patch.setattr(backend, "download", lambda self, x: fetched.append(x.spec.nbytes) or download(self, x))
        found = program(array)
    assert sum(fetched) < VALUES.nbytes / 100
    assert isinstance(found.data, eg.Tensor)
    assert found.data.device == array.data.device
    assert found.data.sharding.axis is not None or found.nbytes < VALUES.nbytes / 4
    expected = program(xr.DataArray(VALUES, COORDS))
    assert found.dtype == expected.dtype
    xr.testing.assert_allclose(found.as_numpy(), expected, rtol=1e-6, atol=1e-6 if found.dtype == "float32" else 1e-12)


def test_a_rolling_mean_takes_no_memory_for_each_window():
    values = np.random.default_rng(0).normal(size=(4000, 200))  # Its windows would take 1.9 GB, and their mask 0.24.
    with eg.LocalCluster(workers=2, memory_limit=200 << 20) as cluster, eg.connect(cluster) as ctx:
        array = xr.DataArray(eg.Mesh(ctx.tasks("worker")).shard(values), dims=("time", "cell"))
        found = array.rolling(time=300).mean()
        np.testing.assert_allclose(found[2100], values[1801:2101].mean(0))
        assert sum(each["bytes_sent"] for each in ctx.stats().values()) < values.nbytes / 2
