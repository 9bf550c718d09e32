"""The settings, read from environment variables. docs/reference/running.md lists them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rungway.common import size_limits
from rungway.common.errors import StartupError
from rungway.common.slurm import Allocation, allocation_in
from rungway.common.storage import Storage, open_storage
from rungway.common.units import parse_bytes
from rungway.common.usage import DEFAULT_PRICES, Prices


@dataclass(frozen=True)
class Settings:
    home: Path
    database_url: str
    storage_url: str
    url: str | None = None
    token: str | None = None
    advertise_url: str | None = None
    ray_address: str | None = None
    lease_seconds: float = 30
    checkpoint_seconds: float = 60
    turn_seconds: float = 600
    scale_up_seconds: float = size_limits.SCALE_UP_SECONDS
    data_cache_bytes: float | None = None
    prices: Prices = field(default_factory=lambda: DEFAULT_PRICES)
    powercap_dir: str | None = None
    former_storage_url: str | None = None
    joins_ray: bool = False
    slurm: Allocation | None = None
    """The allocation whose nodes embedded Ray is to use."""
    webhook_url: str | None = field(default=None, repr=False)
    log_level: str = "warning"
    log_format: str = "text"


def read_settings(env: Mapping[str, str] = os.environ) -> Settings:
    home = Path(env.get("RUNGWAY_HOME") or "~/.rungway").expanduser().absolute()
    token = env.get("RUNGWAY_TOKEN", "").strip() or None
    if token and not (token.isascii() and token.isprintable()):
        raise StartupError("RUNGWAY_TOKEN must be printable ASCII")
    webhook = env.get("RUNGWAY_WEBHOOK_URL", "").strip() or None
    if webhook and not webhook.startswith(("http://", "https://")):
        raise StartupError("RUNGWAY_WEBHOOK_URL must start with http:// or https://")
    # To Ray, "local" means a new cluster, which must be started as the embedded one is.
    ray_address = None if env.get("RAY_ADDRESS") in (None, "", "local") else env["RAY_ADDRESS"]
    uses_slurm = _choice(env, "RUNGWAY_SLURM", "true", "false") == "true" and not ray_address
    return Settings(
        home=home,
        database_url=env.get("RUNGWAY_DATABASE_URL") or f"sqlite:///{home / 'rungway.db'}",
        storage_url=env.get("RUNGWAY_STORAGE_URL") or str(home / "files"),
        url=service_urls(env.get("RUNGWAY_URL", ""), "RUNGWAY_URL"),
        token=token,
        advertise_url=service_urls(env.get("RUNGWAY_ADVERTISE_URL", ""), "RUNGWAY_ADVERTISE_URL"),
        ray_address=ray_address,
        slurm=allocation_in(env) if uses_slurm else None,
        lease_seconds=_seconds(env, "RUNGWAY_LEASE_SECONDS", Settings.lease_seconds, least=2),
        checkpoint_seconds=_seconds(
            env, "RUNGWAY_CHECKPOINT_SECONDS", Settings.checkpoint_seconds, least=0
        ),
        turn_seconds=_seconds(env, "RUNGWAY_TURN_SECONDS", Settings.turn_seconds, least=1),
        scale_up_seconds=_seconds(env, "RUNGWAY_WIDEN_SECONDS", Settings.scale_up_seconds, least=1),
        data_cache_bytes=_bytes(env, "RUNGWAY_DATA_CACHE_BYTES"),
        prices=_prices(env.get("RUNGWAY_PRICES", "")),
        powercap_dir=env.get("RUNGWAY_POWERCAP_DIR") or None,
        former_storage_url=env.get("RUNGWAY_FORMER_STORAGE_URL") or None,
        joins_ray=_choice(env, "RUNGWAY_JOIN_RAY", "false", "true") == "true",
        webhook_url=webhook,
        log_level=_choice(env, "RUNGWAY_LOG_LEVEL", "warning", "info", "error"),
        log_format=_choice(env, "RUNGWAY_LOG_FORMAT", "text", "json"),
    )


def storage_at(url: str, setting: str = "RUNGWAY_STORAGE_URL") -> Storage:
    """Open the storage that a setting names, or raise StartupError."""
    try:
        return open_storage(url)
    except (ImportError, ValueError) as error:
        raise StartupError(f"cannot use {setting}: {error}") from None


def service_urls(text: str, name: str) -> str | None:
    """Check and normalise a comma-separated list of the URLs of a service and its standbys."""
    urls = [url.strip().rstrip("/") for url in text.split(",") if url.strip()]
    for url in urls:
        if not url.startswith(("http://", "https://")):
            raise StartupError(f"{name} must start with http:// or https://; it is {url!r}")
    return ",".join(urls) or None


def _choice(env: Mapping[str, str], name: str, default: str, *others: str) -> str:
    chosen = env.get(name, "").strip().lower() or default
    if chosen not in (default, *others):
        raise StartupError(
            f"{name} must be one of {', '.join([default, *others])}; it is {chosen!r}"
        )
    return chosen


def _prices(text: str) -> Prices:
    prices = {}
    for entry in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"\s*([^\s=]+)\s*=\s*(\d{0,12}\.?\d{1,12}(e-\d+)?)\s*", entry)
        if not match:
            raise StartupError(
                "RUNGWAY_PRICES lists the price of an hour of each kind, as in "
                f"cpu=0.04,gpu=1.5,H100=4; {entry.strip()!r} is not such a pair"
            )
        prices[match[1].lower()] = float(match[2])
    if prices and not prices.keys() >= DEFAULT_PRICES.keys():
        raise StartupError("RUNGWAY_PRICES needs a price for `cpu` and for `gpu`, which may be 0")
    return prices or DEFAULT_PRICES


def _bytes(env: Mapping[str, str], name: str) -> float | None:
    if not (text := env.get(name, "").strip()):
        return None
    try:
        return float(parse_bytes(text))
    except ValueError as error:
        raise StartupError(f"{name}: {error}") from None


def _seconds(env: Mapping[str, str], name: str, default: float, least: float) -> float:
    text = env.get(name) or str(default)
    if not text.replace(".", "", 1).isdecimal() or float(text) < least:
        raise StartupError(f"{name} must be a number of seconds, {least} or more; it is {text!r}")
    return float(text)
