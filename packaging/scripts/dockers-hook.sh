# This package had the name by which `docker run --gpus` finds our hook.
if [ -e /usr/bin/gpuhook-hook ] && [ ! -e /usr/bin/nvidia-container-runtime-hook ]; then
    ln -sfn gpuhook-hook /usr/bin/nvidia-container-runtime-hook
fi
