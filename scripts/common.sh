# shellcheck shell=bash
# What the scripts beside this file share. They source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${LOCKSTEP_BUILD:-$root/build}

build_packages=(g++ cmake ninja-build ccache pkg-config libopenmpi-dev openmpi-bin libhdf5-dev
  libdnnl-dev libhwy-dev libboost-program-options-dev libfmt-dev nlohmann-json3-dev zlib1g-dev
  libxxhash-dev libzip-dev liblzf-dev libunistring-dev libonig-dev libcurl4-openssl-dev python3-jinja2
  libturbojpeg0-dev libpng-dev libexif-dev libtiff-dev libwebp-dev libgraphicsmagick1-dev
  libonnx-dev libprotobuf-dev)

# Open MPI refuses root unless told twice, and in a container everyone is root.
if ((EUID == 0)); then
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

is_installed() {
  [[ $(dpkg-query -W -f='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# Installs the build's packages and the given ones, if any is missing. Where that cannot be done it
# says what is needed and goes on, since the libraries may come from modules or from conda.
install_packages() {
  local package missing=()
  [[ -z ${LOCKSTEP_IN_CONDA:-} ]] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt. Install what these Debian packages hold, if you have not:" >&2
    echo "  ${build_packages[*]} $*" >&2
    return
  fi
  for package in "${build_packages[@]}" "$@"; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ! as_root true 2>/dev/null; then
    echo "Without root or sudo these cannot be installed. If the build fails, ask for:" >&2
    echo "  apt-get install ${missing[*]}" >&2
    return
  fi
  echo "Installing ${missing[*]}" >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Without the right to install what is missing, it runs this script again in a conda environment, if
# there is a tool for one. Its arguments are those of the script.
enter_conda_if_needed() {
  local package tool lacks=false
  [[ -z ${LOCKSTEP_IN_CONDA:-} ]] || return 0
  for package in "${build_packages[@]}"; do
    is_installed "$package" || lacks=true
  done
  if ! $lacks || { command -v apt-get >/dev/null && as_root true 2>/dev/null; }; then return 0; fi
  tool=$(command -v micromamba || command -v mamba || command -v conda) || return 0
  local prefix=$build/conda
  if [[ ! -x $prefix/bin/mpirun ]]; then
    echo "Without root, the libraries come from conda-forge, and go to $prefix" >&2
    "$tool" env create --yes --quiet --prefix "$prefix" --file "$root/environment.yml"
  fi
  exec "$tool" run --prefix "$prefix" env LOCKSTEP_IN_CONDA=1 CMAKE_PREFIX_PATH="$prefix" "$0" "$@"
}

# Makes an environment with PyTorch, unless there is one, and sets $peer to its folder.
install_pytorch() {
  peer=${LOCKSTEP_PEER:-$root/build/pytorch}
  "$peer/bin/python" -c 'import torch, matplotlib, h5py, pytest, tensorboard, lightning, transformers, accelerate, sklearn, pandas, netCDF4, peft, trl, pyarrow, onnx, onnxruntime' \
    2>/dev/null && return
  if command -v micromamba >/dev/null; then  # A tenth of the download: it has no CUDA.
    micromamba create --yes --quiet --prefix "$peer" -c conda-forge \
      pytorch-cpu matplotlib-base h5py pytest pip
    # conda-forge's TensorBoard would hold PyTorch back to an older version.
    "$peer/bin/pip" install --quiet --no-compile tensorboard
  else
    install_packages python3-venv
    /usr/bin/python3 -m venv "$peer"
    "$peer/bin/pip" install --quiet --no-compile torch matplotlib h5py pytest tensorboard
  fi
  "$peer/bin/pip" install --quiet --no-compile lightning transformers accelerate keras scikit-learn pillow \
    pandas netCDF4 peft trl pyarrow onnx onnxruntime
}

# Succeeds if CMake has found the path of this name.
cmake_found() {
  grep -qE "^$1:[A-Z]+=/" "$build/CMakeCache.txt"
}

# Fetches the headers of NVIDIA's cuDNN frontend into a folder. They are the same in every wheel, so
# naming a version of Python lets the pip of any other fetch them.
install_cudnn_frontend() {
  local python=python3
  if ! "$python" -m pip --version &>/dev/null; then
    python=/usr/bin/python3
    install_packages python3-pip
  fi
  echo "Fetching the cuDNN frontend into $1" >&2
  PIP_ROOT_USER_ACTION=ignore PIP_USER=0 "$python" -m pip install --quiet --disable-pip-version-check \
    --no-deps --no-compile --only-binary :all: --python-version 3.12 --upgrade \
    --target "$1" 'nvidia-cudnn-frontend==1.35.*' ||
    echo "pip could not fetch the cuDNN frontend, so the build goes on without cuDNN." >&2
}

# Builds one target. Further arguments go to CMake. Files are joined into a few large ones, so that
# each library's headers are parsed less often.
build_target() {
  local target=$1 frontend=${CUDNN_FRONTEND_HOME:-$root/build/cudnn-frontend}
  shift
  local configure=(cmake -S "$root" -B "$build" -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=24 "$@")
  if [[ ! -e $build/CMakeCache.txt ]] && command -v ninja >/dev/null; then
    configure+=(-G Ninja)
  fi
  # Only CMake knows whether there is a cuDNN to fetch the frontend for.
  if [[ ! -e $frontend/include/cudnn_frontend.h ]]; then
    "${configure[@]}" --log-level=ERROR >/dev/null
    if cmake_found CUDNN_INCLUDE_DIR && ! cmake_found CUDNN_FRONTEND_INCLUDE_DIR; then
      install_cudnn_frontend "$frontend"
    fi
  fi
  "${configure[@]}" --log-level=NOTICE
  cmake --build "$build" --parallel "$(nproc)" --target "$target"
}
