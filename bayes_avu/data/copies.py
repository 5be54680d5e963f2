"""Near copies of one picture, which must share a split and count once in a risk bound.

No distance tells copies from look-alikes: two solar cells are closer than a photo and its
brightened copy. But a copy differs only by a tone curve and noise, while another picture differs in
shapes. So copies are the neighbours that differ in shape far less than the next nearest picture.
"""

import zlib
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from scipy.fft import dct
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, affine_grid, avg_pool2d, grid_sample, normalize

_SIDE = 16
_COLOUR_SIDE = 4
_CHECKSUM_BYTES = 8
_GREYS = _SIDE**2
_COLOURS = 3 * _COLOUR_SIDE**2
_LUMA = (0.299, 0.587, 0.114)
_VALUES_AT_ONCE = 2**21
_PAIRS = 2 * 10**6  # Shared among the images, as neighbours to compare with.
_FEWEST_NEIGHBOURS = 32
_MOST_NEIGHBOURS = 128
# The search is approximate: it may settle for neighbours this much further than the nearest. A
# retouched copy lies far nearer than any other thumbnail, and a crop's features only a little.
_THUMBNAIL_SLACK = 16
_FEATURE_SLACK = 3
_SEARCH_DIMENSIONS = 64
# Differences of shape are shares of a picture's own contrast. The next picture must be `_GAP`
# times as far as a copy. The less alike that picture is, the more a copy may differ.
_GAP = 2.2
_SLIGHT = 0.04
_LENIENCE = 0.65
_LARGEST_DIFFERENCE = 0.15
_FEATURE_GAP = 1.25
# A crop is at most this far from its original once aligned, and this much further before.
_ALIGNED_DISTANCE = 0.35
_GAIN_FROM_ALIGNING = 1.6
_ZOOMS = (1, 0.95, 0.88, 0.8)
_SHIFTS = (0, 0.04, -0.04, 0.1, -0.1, 0.17, -0.17)


def _blocks(count: int, values_each: int) -> Iterator[slice]:
    step = max(1, _VALUES_AT_ONCE // values_each)
    return (slice(start, start + step) for start in range(0, count, step))


def thumbnails(pixels: Tensor | np.ndarray) -> np.ndarray:
    """uint8 `[image, channel, side, side]` to uint8 `[image, 312]`.

    Each is 16×16 grey values, 4×4 colours, and a checksum of the pixels.
    """
    packed = np.empty((len(pixels), _GREYS + _COLOURS + _CHECKSUM_BYTES), np.uint8)
    for rows in _blocks(len(pixels), int(np.prod(pixels.shape[1:]))):
        part = np.array(np.asarray(pixels[rows]), order="C")
        rgb = adaptive_avg_pool2d(torch.from_numpy(part).float(), _SIDE).expand(-1, 3, -1, -1)
        grey = torch.einsum("c,ichw->ihw", torch.tensor(_LUMA), rgb)
        colours = adaptive_avg_pool2d(rgb, _COLOUR_SIDE)
        small = torch.cat([grey.flatten(1), colours.flatten(1)], 1).round()
        checksums = np.array([(zlib.crc32(image), zlib.adler32(image)) for image in part], "<u4")
        packed[rows] = np.hstack([small.byte().numpy(), checksums.view(np.uint8)])
    return packed


def _planes(patterns: Tensor) -> tuple[Tensor, Tensor]:
    """`[..., 304]` as `[..., 1, 16, 16]` greys and `[..., 3, 4, 4]` colours."""
    grey, colours = patterns.split([_GREYS, _COLOURS], -1)
    return grey.unflatten(-1, (1, _SIDE, -1)), colours.unflatten(-1, (3, _COLOUR_SIDE, -1))


def _patterns(small: np.ndarray) -> Tensor:
    """`[image, 304]` thumbnails without their brightness, tint and contrast."""
    patterns = torch.from_numpy(small[:, :-_CHECKSUM_BYTES].astype(np.float32))
    grey, colours = _planes(patterns)
    grey -= grey.mean((2, 3), keepdim=True)
    colours -= colours.mean((2, 3), keepdim=True)
    colours -= colours.mean(1, keepdim=True)
    return patterns.div_(patterns[:, :_GREYS].norm(dim=1, keepdim=True).clamp_min(1))


def _turned_alike(patterns: Tensor, others: Tensor) -> Tensor:
    """`[image, other, 304]` patterns, each flipped and turned to fit its `[image, 304]` best."""
    planes = _planes(torch.arange(_GREYS + _COLOURS))
    orders = torch.stack(
        [
            torch.cat([(p.mT if mirrored else p).rot90(turns, (1, 2)).flatten() for p in planes])
            for mirrored, turns in product((False, True), range(4))
        ]
    )
    best = (others @ patterns[:, orders.argsort(1)].mT).argmax(2)
    return others.gather(2, torch.embedding(orders, best))


def _without_orientation(patterns: Tensor) -> Tensor:
    """`[image, 64]` sizes of cosine coefficients, which no flip or quarter turn changes."""
    basis = torch.from_numpy(dct(np.eye(_SIDE, dtype=np.float32), norm="ortho")[:, :8])
    frequency = torch.arange(8.0)
    sizes = (basis.T @ _planes(patterns)[0][:, 0] @ basis).abs() * frequency.hypot(
        frequency[:, None]
    )
    either_way = sizes.maximum(sizes.mT).triu() + sizes.minimum(sizes.mT).tril(-1)
    return normalize(either_way.flatten(1))


def _neighbours(points: Tensor, count: int, slack: float) -> Tensor:
    """`[image, count]` other points that lie near each, nearest first."""
    _, nearest = KDTree(points).query(points, count + 1, slack, workers=torch.get_num_threads())
    # Among equal points, a point need not come first in its own list.
    is_itself = nearest == np.arange(len(points))[:, None]
    others = is_itself.argsort(1, kind="stable")[:, :count]
    return torch.from_numpy(np.take_along_axis(nearest, others, 1))


def _shape_differences(patterns: Tensor, images: Tensor, neighbours: Tensor) -> Tensor:
    """`[image, neighbour]`: how much of a neighbour neither a tone curve nor noise explains."""
    differences = torch.empty(neighbours.shape)
    for rows in _blocks(len(images), max(8, neighbours.shape[1]) * patterns.shape[1]):
        image = patterns[images[rows]]
        others = _turned_alike(image, torch.embedding(patterns, neighbours[rows]))
        tones = image[:, :_GREYS, None] * _SIDE
        curves = torch.linalg.qr(torch.linalg.vander(tones[..., 0], N=5)).Q
        terms = others[..., :_GREYS] @ curves
        left = others[..., :_GREYS] - terms @ curves.mT
        # Noise is independent from one pixel to the next, and shapes are not.
        smooth = sum(torch.linalg.vecdot(left[..., n:], left[..., :-n]) for n in (1, _SIDE)) / 2
        whole = torch.linalg.vecdot(left, left)
        # Colours may fade or deepen, but red is no copy of green.
        colour = image[:, None, _GREYS:]
        colours = others[..., _GREYS:]
        clash = colour.norm(dim=2) * colours.norm(dim=2) / 2 - (colour * colours).sum(2)
        # Clipped highlights bend the curve, and leave more than any curve of thumbnails explains.
        bend = terms[..., 2:].square().sum(2)
        shapes = (smooth - 0.08 * whole) * (whole / (whole + bend + 1e-9))
        differences[rows] = shapes.maximum(0.01 * whole) + clash.clamp_min(0)
    flat = patterns[:, :_GREYS].norm(dim=1) < 0.5
    return differences.sqrt().clamp_min(0.01).masked_fill(flat[neighbours] | flat[images, None], 1)


def _before_last_gap(rising: Tensor, gaps: Tensor, most: Tensor) -> Tensor:
    """`[image]` largest distances of groups that end at a gap and hold at most `most` images."""
    fits = torch.arange(2, rising.shape[1] + 1) <= most[:, None]
    return torch.where(gaps & fits, rising[:, :-1], -1).amax(1)


def _retouched_pairs(patterns: Tensor, count: int, most: Tensor) -> Tensor:
    """`[pair, 2]` images that are the same but for orientation, tone and noise."""
    neighbours = _neighbours(_without_orientation(patterns), count, _THUMBNAIL_SLACK)
    nearest = _shape_differences(patterns, torch.arange(len(patterns)), neighbours[:, :4])
    images = (nearest.amin(1) <= _LARGEST_DIFFERENCE).nonzero()[:, 0]
    differences = _shape_differences(patterns, images, neighbours[images])
    rising = differences.sort(1).values
    near = rising[:, :-1]
    beyond = rising[:, 1:]
    allowed = (_LENIENCE * beyond**2).clamp(_SLIGHT, _LARGEST_DIFFERENCE)
    edges = _before_last_gap(rising, (beyond > _GAP * near) & (near <= allowed), most[images])
    rows, columns = (differences <= edges[:, None]).nonzero().T
    return torch.stack([images[rows], neighbours[images[rows], columns]], 1)


def _are_crops(patterns: Tensor, pairs: Tensor) -> Tensor:
    """`[pair]`: whether the second is the first, zoomed or moved."""
    views = [[[zoom, 0, x], [0, zoom, y]] for zoom, x, y in product(_ZOOMS, _SHIFTS, _SHIFTS)]
    grids = affine_grid(torch.tensor(views), [len(views), 1, _SIDE, _SIDE], align_corners=False)
    pixels = torch.eye(_GREYS).view(1, _GREYS, _SIDE, _SIDE).expand(len(views), -1, -1, -1)
    moved = grid_sample(pixels, grids, padding_mode="border", align_corners=False)
    warps = avg_pool2d(moved[..., 1:-1, 1:-1], 2).flatten(2)  # [view, pixel, 7×7 middle]
    warps = (warps - warps.mean(2, keepdim=True)).transpose(0, 1).contiguous()
    is_crop = torch.empty(len(pairs), dtype=torch.bool)
    for rows in _blocks(len(pairs), warps[0].numel()):
        first, second = patterns[pairs[rows]].unbind(1)
        second = _turned_alike(first, second[:, None])[:, 0]
        seen = normalize(torch.tensordot(first[:, :_GREYS], warps, 1), dim=2)
        distances = (seen - normalize(second[:, :_GREYS] @ warps[:, 0])[:, None]).norm(dim=2)
        limit = (distances[:, 0] / _GAIN_FROM_ALIGNING).clamp_max(_ALIGNED_DISTANCE)
        is_crop[rows] = distances.amin(1) < limit
    return is_crop


def _cropped_pairs(patterns: Tensor, features: Tensor, count: int, most: Tensor) -> Tensor:
    """`[pair, 2]` images whose features stand apart together, and whose thumbnails agree."""
    features = normalize(features - features.mean(0)).nan_to_num_()
    main_axes = torch.linalg.eigh(features.T @ features).eigenvectors[:, -_SEARCH_DIMENSIONS:]
    neighbours = _neighbours(features @ main_axes, count, _FEATURE_SLACK)
    cosines = torch.empty(neighbours.shape)
    for rows in _blocks(len(features), count * features.shape[1]):
        cosines[rows] = torch.einsum("if,inf->in", features[rows], features[neighbours[rows]])
    distances = (2 - 2 * cosines).clamp_min(1e-4).sqrt()
    rising = distances.sort(1).values
    edges = _before_last_gap(rising, rising[:, 1:] > _FEATURE_GAP * rising[:, :-1], most)
    images, columns = (distances <= edges[:, None]).nonzero().T
    pairs = torch.stack([images, neighbours[images, columns]], 1)
    return pairs[_are_crops(patterns, pairs)] if len(pairs) else pairs


def copy_groups(
    thumbnails: Tensor | np.ndarray,
    features: Tensor | np.ndarray | None = None,
    labels: Tensor | np.ndarray | None = None,
) -> np.ndarray:
    """`[image]` group numbers, counted from 0 in order of first appearance. Copies share one.

    It finds any number of exact copies, and up to 120 changed copies of each picture. Above 15,000
    images that limit falls, to 30 at 60,000.

    Args:
        thumbnails: `[image, byte]`, from the function of that name. They show flipped, turned,
            resaved, noisy and brightened copies.
        features: `[image, feature]` from a frozen backbone. They show slightly cropped ones too.
        labels: `[image]`. More than four look-alikes that make up over half of their class are what
            that class looks like, and no copies. Without labels, a class is half of the images.
    """
    small = np.asarray(thumbnails)
    checksums = np.ascontiguousarray(small[:, -_CHECKSUM_BYTES:]).view("<u8")[:, 0]
    _, distinct, groups = np.unique(checksums, return_index=True, return_inverse=True)
    total = len(distinct)
    if total > 2:
        class_sizes = np.full(total, total // 2)
        if labels is not None:
            _, classes, sizes = np.unique(
                np.asarray(labels)[distinct], return_inverse=True, return_counts=True
            )
            class_sizes = sizes[classes]
        most = torch.from_numpy(class_sizes // 2).clamp_min(4)
        count = min(total - 1, _MOST_NEIGHBOURS, max(_PAIRS // total, _FEWEST_NEIGHBOURS))
        patterns = _patterns(small[distinct])
        pairs = _retouched_pairs(patterns, count, most)
        if features is not None:
            points = torch.as_tensor(features)[distinct].float()
            pairs = torch.cat([pairs, _cropped_pairs(patterns, points, count, most)])
        graph = coo_array((np.ones(len(pairs)), tuple(pairs.numpy().T)), (total, total))
        groups = connected_components(graph, directed=False)[1][groups]
    _, starts, groups = np.unique(groups, return_index=True, return_inverse=True)
    return starts.argsort().argsort()[groups]
