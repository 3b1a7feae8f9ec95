"""ResNets of transformers and timm."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers
from launch import Project
from PIL import Image
from torch import nn

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]


def shaken(model):
    """So that every batchnorm matters."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data += 0.3 * torch.rand_like(tensor)
    return model.eval()


def save_pictures(folder, count=12):
    random = np.random.default_rng(0)
    pictures = [
        random.integers(0, 128, (*random.integers(20, 90, 2), 3), np.uint8) for _ in range(count)
    ]
    for number, pixels in enumerate(pictures):
        pixels[..., 0] += np.uint8(127 * (number >= count // 2))
        path = folder / f"photos/{'blue' if number < count // 2 else 'red'}/{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return pictures


def predicted(project):
    result = project.call("import", "model", "--out", "m.h5")
    assert result.returncode == 0, result.stderr
    header, *rows = project.call("predict", "m.h5", "--data", "photos").stdout.splitlines()
    return header, np.array([row.split(",")[2:] for row in rows], float)


def through_onnx(project, pictures):
    project.call("export", "m.h5", "--format", "onnx", "--out", "m.onnx")
    session = onnxruntime.InferenceSession(project.folder / "m.onnx")
    return np.array([session.run(None, {"input": pixels[None]})[0][0] for pixels in pictures])


def save_resnet(folder, **settings):
    torch.manual_seed(0)
    labels = dict(enumerate(["ant", "bee", "cat"]))
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24], depths=[2, 1, 2], id2label=labels, **settings
    )
    model = shaken(transformers.ResNetForImageClassification(config))
    model.save_pretrained(folder / "model")
    images = {
        "size": {"shortest_edge": 28},
        "crop_pct": 0.875,
        "image_mean": MEAN,
        "image_std": STD,
        "resample": 3,
    }
    (folder / "model/preprocessor_config.json").write_text(json.dumps(images))
    return model, transformers.ConvNextImageProcessorPil(**images)


@pytest.mark.parametrize(
    "settings",
    [
        {"layer_type": "basic"},
        {},
        {"downsample_in_bottleneck": True, "downsample_in_first_stage": True},
    ],
)
def test_a_resnet_of_transformers_gives_its_probabilities(tmp_path, settings):
    model, processor = save_resnet(tmp_path, **settings)
    pictures = save_pictures(tmp_path)
    inputs = processor([Image.fromarray(pixels) for pixels in pictures], return_tensors="pt")
    header, ours = predicted(Project(tmp_path))
    assert header.endswith("p_ant,p_bee,p_cat")
    assert ours == pytest.approx(model(**inputs).logits.softmax(1).detach().numpy(), abs=1e-5)
    assert through_onnx(Project(tmp_path), pictures) == pytest.approx(ours, abs=1e-5)


def test_a_resnet_with_timms_names_gives_them_too_and_another_kind_is_refused(tmp_path):
    model, _ = save_resnet(tmp_path)
    tensors = {}
    for name, tensor in model.state_dict().items():
        words = name.split(".")
        kind = "conv" if "convolution" in words else "bn"
        if "stages" not in words:
            module = "fc" if words[0] == "classifier" else f"{kind}1"
        elif "shortcut" in words:
            module = f"layer{int(words[3]) + 1}.{words[5]}.downsample.{int(kind == 'bn')}"
        else:
            module = f"layer{int(words[3]) + 1}.{words[5]}.{kind}{int(words[7]) + 1}"
        tensors[f"{module}.{words[-1]}"] = tensor
    images = {"input_size": [3, 28, 28], "crop_pct": 0.875, "mean": MEAN, "std": STD}

    def save(architecture, **more):
        safetensors.torch.save_file(tensors | more, tmp_path / "model/model.safetensors")
        config = {"architecture": architecture, "pretrained_cfg": images}
        (tmp_path / "model/config.json").write_text(json.dumps(config))
        return Project(tmp_path).call("import", "model", "--out", "m.h5").stderr

    assert "and not resnetblur50" in save("resnetblur50")
    assert "se.weight has no place" in save("resnet50", **{"layer1.0.se.weight": torch.ones(1)})
    save("resnet50")
    crops = []
    pictures = save_pictures(tmp_path)
    for pixels in pictures:  # As torchvision's Resize and CenterCrop do it.
        sides = [32 * side // min(pixels.shape[:2]) for side in pixels.shape[1::-1]]
        left, top = (round((side - 28) / 2) for side in sides)
        scaled = Image.fromarray(pixels).resize(sides, Image.BICUBIC)
        crops.append((np.array(scaled.crop((left, top, left + 28, top + 28))) / 255 - MEAN) / STD)
    inputs = torch.tensor(np.array(crops), dtype=torch.float32).permute(0, 3, 1, 2)
    expected = model(inputs).logits.softmax(1).detach().numpy()
    assert predicted(Project(tmp_path))[1] == pytest.approx(expected, abs=1e-5)
    assert through_onnx(Project(tmp_path), pictures) == pytest.approx(expected, abs=1e-5)


def test_transfer_learning_keeps_the_models_size_and_normalisation(tmp_path):
    save_resnet(tmp_path, layer_type="basic")
    save_pictures(tmp_path, 200)
    project = Project(tmp_path)
    project.call("import", "model", "--out", "m.h5")
    project.defaults = {"init": "m.h5", "replace_last": True, "train": "photos", "valid_split": 0.2}
    run = project.train()
    assert "fine-tuning takes the defaults" in run.log and run.summary["valid"]["accuracy"] == 1
    data = project.json("inspect", run.folder / "best.h5")["data"]
    assert data["input_shape"] == [28, 28, 3] and data["classes"] == ["blue", "red"]
    assert data["mean"] == pytest.approx(MEAN) and data["centre_share"] == 0.875
