"""python no_weights.py NAME FOLDER: loads, moves and saves models. It prints what the host gave."""

import resource
import sys
from pathlib import Path

import torch

folder = Path(sys.argv[2])


def llama():
    from peft import LoraConfig, PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda()
    model.save_pretrained("saved")
    torch.save(model.state_dict(), "model.pt")
    model.load_state_dict(torch.load("model.pt", map_location="cuda"))
    LoraConfig(target_modules=["q_proj"]).save_pretrained("adapter")
    PeftModel.from_pretrained(model, "adapter")


def from_the_hub():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(str(folder), dtype=torch.float16, device_map=0)
    model(torch.ones(2, 16, dtype=torch.long, device="cuda"))


def diffusers_and_timm():
    import diffusers
    import timm

    diffusers.UNet2DModel.from_pretrained(folder, subfolder="unet").cuda()
    timm.create_model(f"local-dir:{folder}", pretrained=True).cuda()


globals()[sys.argv[1]]()
written = sum(path.stat().st_blocks * 512 for path in Path().rglob("*"))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, written)
