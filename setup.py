"""Builds the launcher and the host model of Ascend C. The rest is in pyproject.toml."""

from glob import glob

from setuptools import Extension, find_packages, setup

SOURCES = "mfusion_backend.ascendc_sources"
FLAGS = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-Wextra"]

setup(
    packages=[*find_packages(include=["mfusion_backend*"]), SOURCES],
    package_dir={"mfusion_backend": "mfusion_backend", SOURCES: "csrc/ascendc"},
    ext_modules=[
        Extension(
            "mfusion_backend._launcher",
            sources=sorted(glob("csrc/*.cpp")),
            depends=[
                *sorted(glob("csrc/*.h")),
                "csrc/ascendc/support/abi.h",
                "csrc/ascendc/model/include/run.h",
            ],
            extra_compile_args=FLAGS,
            libraries=["dl"],
            language="c++",
        ),
        # A plain shared library, which kernels that are compiled for the host model call.
        Extension(
            "mfusion_backend._ascendc_model",
            sources=sorted(glob("csrc/ascendc/model/*.cpp")),
            depends=sorted(glob("csrc/ascendc/**/*.h", recursive=True)),
            extra_compile_args=[*FLAGS, "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno"],
            language="c++",
        ),
    ],
)
