# An earlier removal may have turned the engines' links away from us.
for link in /etc/gpuhook/links/gpuhook-* /etc/gpuhook/links/*/gpuhook-runc; do
    if [ -L "$link" ]; then
        ln -sfn "/usr/bin/${link##*/}" "$link"
    fi
done
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    systemctl start gpuhook-warm.path gpuhook-warm.service || :
    systemctl try-restart gpuhook-watch.service || :
fi
