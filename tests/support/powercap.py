"""A folder with the files of Linux's RAPL counters."""

ZONES = {"package": "0", "core": "0:0", "dram": "0:1", "psys": "1"}


class Powercap:
    def __init__(self, folder):
        self.folder = folder
        for name, number in ZONES.items():
            (zone := folder / f"intel-rapl:{number}").mkdir(parents=True)
            (zone / "name").write_text("package-0\n" if name == "package" else f"{name}\n")
            (zone / "max_energy_range_uj").write_text("262143328850\n")
        self.set(**dict.fromkeys(ZONES, 0))

    def set(self, **joules):
        for name, amount in joules.items():
            (self.folder / "new").write_text(f"{amount * 10**6}\n")
            (self.folder / "new").replace(self.folder / f"intel-rapl:{ZONES[name]}/energy_uj")
