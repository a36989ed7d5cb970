"""A year of hourly temperatures in Seattle and San Francisco, analysed with xarray on a mesh.

`analyse` is ordinary xarray code. The only line that knows of the mesh is the one that shards the data; for an array
that is too large for the client, `eg.io.load(path, device=mesh)` takes its place.

The data is from the US National Oceanic and Atmospheric Administration (NOAA), is in the public domain, and comes with
the `vega_datasets` package.
"""

import pandas as pd
import xarray as xr
from vega_datasets import local_data

import eagerly as eg


def load() -> xr.DataArray:
    """Degrees Fahrenheit for each hour of 2010 and each city. An hour that the files lack is NaN."""
    tables = {"Seattle": local_data.seattle_temps(), "San Francisco": local_data.sf_temps()}
    frame = pd.DataFrame({city: table.set_index("date")["temp"] for city, table in tables.items()}).asfreq("h")
    return xr.DataArray(frame, dims=("time", "city"))


def analyse(fahrenheit: xr.DataArray) -> dict[str, xr.DataArray]:
    celsius = (fahrenheit - 32) / 1.8
    monthly = celsius.resample(time="MS").mean()
    by_hour = celsius.groupby("time.hour")
    daily_cycle = by_hour.mean()
    return {
        "mean of the year": monthly.weighted(monthly.time.dt.days_in_month).mean("time"),
        "warmest month": monthly.max("time"),
        "coldest week": celsius.rolling(time=7 * 24, min_periods=6 * 24).mean().min("time"),
        "95th percentile": celsius.quantile(0.95, "time"),
        "daily swing": daily_cycle.max("hour") - daily_cycle.min("hour"),
        "spread without the daily cycle": (by_hour - daily_cycle).std("time"),
    }


def main() -> None:
    temperatures = load()
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
        mesh = eg.Mesh(ctx.tasks("worker"))
        temperatures = temperatures.copy(data=mesh.shard(temperatures.values))
        print("The workers hold the hours from and to", temperatures.data.sharding.bounds)
        # Nothing comes back from the workers until `to_series` asks for it.
        table = pd.DataFrame({name: result.to_series() for name, result in analyse(temperatures).items()})
    print(table.T.rename_axis(columns="degrees Celsius").round(2))


if __name__ == "__main__":
    main()
