"""What can be read off the Dockerfile. `docs/deployment.md` says how the images themselves are checked."""

import re
from pathlib import Path

DOCKERFILE = (Path(__file__).parents[2] / "Dockerfile").read_text()
STAGES = {
    name: (base, body) for base, name, body in re.findall(r"(?ms)^FROM (\S+) AS (\S+)$(.*?)(?=^FROM|\Z)", DOCKERFILE)
}


def test_the_gpu_image_has_a_mesa_whose_rusticl_drives_amd():
    base, body = STAGES["gpu"]
    assert "trixie" in base
    assert "mesa-opencl-icd" in body and "RUSTICL_ENABLE=radeonsi" in body


def test_the_gpu_image_starts_as_the_others_do():
    instructions = [line for line in STAGES["server"][1].splitlines() if line and not line.startswith("#")]
    assert instructions and [line for line in instructions if line not in STAGES["gpu"][1]] == []
