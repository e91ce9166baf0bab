"""Opens files of saveCache with Python's safetensors, and verifies their checksums.

Usage: python scripts/peers/safetensors-check.py FILE...
"""

import struct
import sys
import zlib
from pathlib import Path

from safetensors import deserialize, safe_open

for path in sys.argv[1:]:
    with safe_open(path, framework="numpy") as file:
        version = file.metadata()["metal-kv.version"]
        stored = file.get_tensor("checksums.layers").tolist()
        [header_checksum] = file.get_tensor("checksums.header").tolist()
        names = [name for name in file.offset_keys() if name.startswith("layers.")]
    # As bytes, because NumPy has no bfloat16.
    contents = Path(path).read_bytes()
    tensors = dict(deserialize(contents))
    [header_bytes] = struct.unpack_from("<Q", contents)
    if header_checksum != zlib.crc32(contents[: 8 + header_bytes]):
        sys.exit(f"{path}: the header is damaged")
    if stored != [zlib.crc32(tensors[name]["data"]) for name in names]:
        sys.exit(f"{path}: a layer is damaged")
    print(f"ok     {Path(path).name}: version {version}, {len(names)} planes")
