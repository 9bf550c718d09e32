from packing import fused, patient_packs, searches

__all__ = ["fused", "patient_packs", "searches"]
