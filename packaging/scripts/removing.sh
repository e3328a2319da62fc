if [ "$1" = 0 ] || [ "$1" = remove ]; then
    systemctl disable --now gpuhook-watch.service >/dev/null 2>&1 || :
    systemctl stop gpuhook-warm.path >/dev/null 2>&1 || :
    rm -f /usr/share/containers/oci/hooks.d/nvidia-gpu.json
    find /usr/bin/nvidia-container-runtime-hook -lname gpuhook-hook -delete 2>/dev/null || :
    /usr/bin/gpuhook retire >&2 || :
fi
# Containers that are starting now still need this version's files.
sleep 5
