# shellcheck shell=bash
# Sourced after env.sh. Downloads the Granite model (2.7 GB), PyTorch with transformers and PEFT, Paddle
# and CUTLASS's headers under target/, and sets the variables that name them. One that is set already is
# left alone. With any of `model`, `torch`, `paddle` and `cutlass` as arguments, it fetches only those.

# environment NAME PACKAGE...: prints the path of a Python that has these packages.
environment() {
  local folder=${root:?}/target/$1
  if [[ ! -f $folder/stamp || $(<"$folder/stamp") != "$folder ${*:2}" ]]; then
    echo "Installing ${*:2} in $folder" >&2
    python3 -m venv --clear "$folder" >&2 || return
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}" >&2 || return
    echo "$folder ${*:2}" >"$folder/stamp"
  fi
  echo "$folder/bin/python"
}

peers=" $* "
[[ $peers =~ \ (model|torch|paddle|cutlass)\  ]] || peers=" model torch paddle cutlass "
if [[ $peers == *" model "* && -z ${FUSED_MOE_MODEL-} ]]; then
  FUSED_MOE_MODEL=$root/target/granite
  hf download ibm-granite/granite-3.1-1b-a400m-instruct --local-dir "$FUSED_MOE_MODEL"
fi
if [[ $peers == *" torch "* && -z ${FUSED_MOE_TORCH_PYTHON-} ]]; then
  FUSED_MOE_TORCH_PYTHON=$(environment torch torch==2.16.0 transformers==5.27.1 peft==0.22.0 accelerate)
fi
if [[ $peers == *" paddle "* && -z ${FUSED_MOE_PADDLE_PYTHON-} ]]; then
  FUSED_MOE_PADDLE_PYTHON=$(environment paddle paddlepaddle==3.3.1 ml_dtypes safetensors setuptools)
fi
if [[ $peers == *" cutlass "* && -z ${FUSED_MOE_CUTLASS-} ]]; then
  environment cutlass --no-deps nvidia-cutlass==4.2.0.0 >/dev/null
  FUSED_MOE_CUTLASS=$(echo "$root"/target/cutlass/lib/python*/site-packages/cutlass_library/source/include)
fi
export FUSED_MOE_MODEL FUSED_MOE_TORCH_PYTHON FUSED_MOE_PADDLE_PYTHON FUSED_MOE_CUTLASS
