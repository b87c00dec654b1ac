import numpy as np
import pytest
import torch
from PIL import Image

from structlit.errors import ConfigurationError
from structlit.loggers.images import image_file, to_rgb_array

RGB = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "image",
    [
        RGB,
        RGB.transpose(2, 0, 1),
        RGB.astype(np.int64),
        np.dstack([RGB, RGB[..., 0]]),
        torch.from_numpy(RGB / 255).permute(2, 0, 1)[None].requires_grad_(),
        Image.fromarray(RGB),
        [RGB],
    ],
)
def test_every_layout_gives_the_same_picture(image):
    pixels = to_rgb_array("x", image)
    assert pixels.dtype == np.uint8 and np.array_equal(pixels, RGB) and not np.shares_memory(pixels, RGB)


def test_floats_beyond_the_unit_range_are_stretched_and_masks_are_white():
    assert to_rgb_array("x", torch.tensor([[-1.0, 0, 1]]).bfloat16())[0, :, 1].tolist() == [0, 128, 255]
    assert to_rgb_array("x", torch.tensor([[0.2, float("nan")]]))[0, :, 2].tolist() == [51, 0]
    assert to_rgb_array("x", torch.tensor([[True, False]]))[0, :, 0].tolist() == [255, 0]


def test_a_batch_becomes_a_grid_row_by_row():
    batch = torch.arange(1, 6, dtype=torch.uint8).reshape(5, 1, 1, 1).expand(5, 1, 2, 2)
    grid = to_rgb_array("x", batch)
    assert grid.shape == (6, 10, 3) and grid[::4, ::4, 0].tolist() == [[1, 2, 3], [4, 5, 0]]


@pytest.mark.parametrize("image", [torch.ones(3), torch.ones(8, 9, 9), torch.ones(0, 3, 5, 5), "cat.png", None, []])
def test_what_is_no_image_is_refused(image):
    with pytest.raises(ConfigurationError, match=r"log_image\('x'\) got .* Pass a PIL image"):
        to_rgb_array("x", image)


def test_each_name_has_a_file_of_its_own_inside_the_folder():
    files = [image_file(name, 1) for name in ("a/b", "a_b", "a b", "../a", "é" * 300, "é" * 301)]
    assert len(set(files)) == 6 and all("/" not in file and len(file.encode()) < 255 for file in files)
