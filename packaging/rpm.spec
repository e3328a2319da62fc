# Built by scripts/rpm, which supplies the sources and defines gpuhook_version and interpreter.

# Each build has a folder of its own, so that an upgrade never mixes two versions' modules.
%global private %{_libdir}/gpuhook/%{version}-%{release}
%global hooks_file %{_datadir}/containers/oci/hooks.d/nvidia-gpu.json
%global units %{_prefix}/lib/systemd/system

%global debug_package %{nil}
%global _build_id_links none
%global __brp_python_bytecompile %{nil}
%global __provides_exclude_from ^%{private}/.*$

Name:           gpuhook
Version:        %{gpuhook_version}
Release:        %{?gpuhook_release}%{!?gpuhook_release:1}%{?dist}
Summary:        Gives containers exactly the GPUs they were allocated
# gpuhook itself is MIT; the others are those of the bundled libraries.
License:        MIT AND BSD-3-Clause AND Apache-2.0 AND PSF-2.0
Source0:        gpuhook-%{version}.tar.gz
Source1:        gpuhook-dependencies.tar
BuildRequires:  %{interpreter}
Recommends:     (crun or runc)

%description
An OCI hook and runc shim that injects device nodes, cgroup rules and driver
files for NVIDIA, AMD and Intel GPUs. CRI-O and podman find it by themselves.
Environment variables select GPUs for privileged containers only.

%package single-tenant
Summary:        Settings for gpuhook on hosts with one tenant
License:        MIT
BuildArch:      noarch
Requires:       %{name} = %{version}-%{release}
Conflicts:      nvidia-container-toolkit

%description single-tenant
Lets any container select GPUs by NVIDIA_VISIBLE_DEVICES, and serves
"docker run --gpus". For hosts such as Amazon ECS instances, and never for a
shared cluster.

%prep
%setup -q -a 1

%build
%{interpreter} -m venv tools
pip="tools/bin/pip --quiet --isolated --disable-pip-version-check"
offline="--no-index --find-links dependencies --no-compile"
$pip install $offline setuptools wheel
$pip install $offline --no-build-isolation --no-deps --target lib -r dependencies/requirements.txt
$pip install $offline --no-deps click-man
rm -rf lib/bin
cp -r src/gpuhook lib/
find lib -type f -exec chmod 644 {} +
find lib -name '*.py' -exec sed -i '1{/^#!/d}' {} +
find lib -name '*.so' -exec chmod 755 {} + -exec strip --strip-unneeded {} +
PYTHONPATH=lib tools/bin/python -B packaging/generate.py generated

%install
install -d %{buildroot}%{private} %{buildroot}%{_bindir} %{buildroot}%{_libexecdir}/gpuhook
cp -r lib/. %{buildroot}%{private}
%{interpreter} -m compileall -q -f -j 0 --invalidation-mode unchecked-hash \
    -d %{private} %{buildroot}%{private}

# rpm puts files in place in order of name: the modules in lib64, then these launchers in
# libexec, then the hooks.d file in share. So nothing is called before it is whole.
for pair in gpuhook:cli gpuhook-hook:hook gpuhook-runc:shim; do
    launcher=%{_libexecdir}/gpuhook/${pair%%:*}
    cat > %{buildroot}$launcher <<END
#!%{interpreter} -IS
import sys
sys.path.append("%{private}")
from gpuhook.${pair#*:} import main
main()
END
    chmod 755 %{buildroot}$launcher
    ln -sr %{buildroot}$launcher %{buildroot}%{_bindir}/
done
ln -s gpuhook-hook %{buildroot}%{_bindir}/nvidia-container-runtime-hook

install -Dm644 hooks.d/nvidia-gpu.json %{buildroot}%{hooks_file}
install -Dm644 config/config.toml %{buildroot}%{_sysconfdir}/gpuhook/config.toml
install -Dm644 config/single-tenant.toml %{buildroot}%{_sysconfdir}/gpuhook/conf.d/50-single-tenant.toml
install -Dm644 packaging/gpuhook-watch.service %{buildroot}%{units}/gpuhook-watch.service
install -Dm644 packaging/gpuhook.cil %{buildroot}%{_datadir}/gpuhook/gpuhook.cil
install -Dm644 -t %{buildroot}%{_mandir}/man1 generated/*.1
install -Dm644 generated/bash %{buildroot}%{_datadir}/bash-completion/completions/gpuhook
install -Dm644 generated/zsh %{buildroot}%{_datadir}/zsh/site-functions/_gpuhook
install -Dm644 generated/fish %{buildroot}%{_datadir}/fish/vendor_completions.d/gpuhook.fish

%check
PYTHONPATH=%{buildroot}%{private} %{interpreter} -BS -c 'from gpuhook.cli import main; main()' \
    list --simulate --json >/dev/null

%post
# An earlier removal may have turned the engines' links away from us.
for link in %{_sysconfdir}/gpuhook/links/gpuhook-* %{_sysconfdir}/gpuhook/links/*/gpuhook-runc; do
    if [ -L "$link" ]; then
        ln -sfn "%{_bindir}/${link##*/}" "$link"
    fi
done
systemctl try-restart gpuhook-watch.service >/dev/null 2>&1 || :

%preun
if [ "$1" = 0 ]; then
    systemctl disable --now gpuhook-watch.service >/dev/null 2>&1 || :
    rm -f %{hooks_file}
    %{_bindir}/gpuhook retire >&2 || :
fi
# Containers that are starting now still need this version's files.
sleep 5

%files
%license LICENSE
%doc README.md CHANGELOG.md docs
%{_bindir}/gpuhook
%{_bindir}/gpuhook-hook
%{_bindir}/gpuhook-runc
%{_libdir}/gpuhook
%{_libexecdir}/gpuhook
%dir %{_sysconfdir}/gpuhook
%dir %{_sysconfdir}/gpuhook/conf.d
%config(noreplace) %{_sysconfdir}/gpuhook/config.toml
%dir %{_datadir}/containers
%dir %{_datadir}/containers/oci
%dir %{_datadir}/containers/oci/hooks.d
%{hooks_file}
%{units}/gpuhook-watch.service
%{_datadir}/gpuhook
%{_mandir}/man1/gpuhook*.1*
%{_datadir}/bash-completion
%{_datadir}/zsh
%{_datadir}/fish

%files single-tenant
%config(noreplace) %{_sysconfdir}/gpuhook/conf.d/50-single-tenant.toml
%{_bindir}/nvidia-container-runtime-hook

%changelog
* Sat Jan 02 2027 The gpuhook developers - 0.2.0-1
- See CHANGELOG.md.
