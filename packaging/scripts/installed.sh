# An earlier removal may have turned the engines' links away from us.
for link in /etc/gpuhook/links/gpuhook-* /etc/gpuhook/links/*/gpuhook-runc; do
    if [ -L "$link" ]; then
        ln -sfn "/usr/bin/${link##*/}" "$link"
    fi
done
# For `docker run --gpus`. No package of ours owns it, so NVIDIA's toolkit can take the name.
if [ ! -e /usr/bin/nvidia-container-runtime-hook ]; then
    ln -sfn gpuhook-hook /usr/bin/nvidia-container-runtime-hook
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    systemctl start gpuhook-warm.path gpuhook-warm.service || :
    systemctl try-restart gpuhook-watch.service || :
fi
