"""What the forkserver of `ranks` imports once, where each rank would take seconds for it."""

import gc
import importlib

gc.disable()
for name in (
    *("splitting", "architectures", "awkward", "tensor_models", "tiling", "sharded_weights"),
    *("own_loops", "planned", "text_recipes", "finetuning_on_ranks", "torch.distributed.fsdp"),
    "rungway.trainers.recipes.supervised.training",
    *(
        f"transformers.models.{family}.modeling_{family}"
        for family in ("llama", "gpt2", "bert", "vit", "resnet", "t5")
    ),
):
    importlib.import_module(name)
gc.freeze()  # Otherwise each rank's collections would walk through all of it, and copy its pages.
gc.enable()
