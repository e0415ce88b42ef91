"""Maps the two source trees into one distribution. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# kernels/ is not a package: it would shadow the `kernels` package that transformers imports. It also installs alone.
setup(
    packages=find_packages(include=["fastragen", "fastragen.*"])
    + find_packages("kernels", include=["fastragen_kernels*"]),
    package_dir={"fastragen": "fastragen", "fastragen_kernels": "kernels/fastragen_kernels"},
    package_data={
        "fastragen": ["py.typed", "config/presets/*.yaml", "config/presets/algorithms/*.yaml", "cli/report/page.html"],
        "fastragen_kernels": ["py.typed"],
    },
)
