"""Write and read HDF5 datasets with a CRC-32, through h5py's faster low-level API.

HDF5's Fletcher-32 is stored inside the chunk, and accepts a chunk that is all 0x00 or all 0xFF.
The CRC-32 is an attribute, which HDF5 stores and checksums with the metadata.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike, NDArray

from probekit.errors import ProbekitError

Arrays = dict[str, NDArray[Any]]
_CRC_ATTRIBUTE = b"crc32"
_SCALAR_SPACE = h5py.h5s.create_simple(())


def write_array(group: h5py.Group, name: str, array: ArrayLike) -> None:
    """Raise `ProbekitError` unless `array` is numeric and `name` has no slash."""
    array = np.asarray(array, order="C")
    if array.dtype.kind not in "biuf" or "/" in name:
        raise ProbekitError(
            f"Cannot store {name!r} of type {array.dtype}; expected numbers, and no / in the name."
        )
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if array.ndim and array.size:
        properties.set_chunk(array.shape)
        properties.set_fletcher32()
    data_type = h5py.h5t.py_create(array.dtype, logical=True)
    space = h5py.h5s.create_simple(array.shape)
    dataset = h5py.h5d.create(group.id, name.encode(), data_type, space, properties)
    dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, array)
    attribute = h5py.h5a.create(dataset, _CRC_ATTRIBUTE, h5py.h5t.STD_U32LE, _SCALAR_SPACE)
    attribute.write(np.array(zlib.crc32(array.data), np.uint32))


def _require_hard_link(group: Any, name: str) -> bytes:
    """Return the encoded `name`. Another kind of link could point outside the file."""
    if group.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
        raise ValueError(f"{name} is a link")
    return name.encode()


def read_arrays[Key](
    file: h5py.File, index: int, names: Mapping[Key, str]
) -> tuple[dict[Key, NDArray[Any]], set[Key]]:
    """Read those datasets of group `index` that exist.

    Returns:
        The arrays by the keys of `names`, and the keys of all-zero arrays that have no CRC-32.

    Raises:
        ValueError: If a dataset is damaged, or its data is stored in another file.
    """
    group = h5py.h5g.open(file.id, _require_hard_link(file.id, str(index)))
    arrays, unverified = {}, set()
    for key, name in names.items():
        if not group.links.exists(name.encode()):
            continue
        dataset = h5py.h5d.open(group, _require_hard_link(group, name))
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5py.h5d.VIRTUAL or properties.get_external_count():
            raise ValueError(f"{name} is stored in another file")
        arrays[key] = array = np.empty(dataset.shape, dataset.dtype)
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
        content = array.reshape(-1).view(np.uint8)
        if h5py.h5a.exists(dataset, _CRC_ATTRIBUTE):
            expected = np.empty((), np.uint32)
            h5py.h5a.open(dataset, _CRC_ATTRIBUTE).read(expected)
            if zlib.crc32(content.data) != expected:
                raise ValueError(f"{name} fails its CRC-32")
        elif content[0] in (0, 0xFF) and content.min() == content.max():
            if content[0]:
                raise ValueError(f"{name} is all 0xFF")
            unverified.add(key)
    return arrays, unverified
