# Built by scripts/package, which makes the build and defines the macros that this file lacks.

# The build is stripped, compiled and checked already, and is the same in every package.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w7.zstdio

Name:           gpuhook
Version:        %{gpuhook_version}
Release:        %{gpuhook_release}
Summary:        Gives containers exactly the GPUs they were allocated
# gpuhook itself is MIT; the others are those of the bundled libraries. python-prctl is GPL-3.
License:        MIT AND Apache-2.0 AND Python-2.0 AND PSF-2.0 AND BSD-2-Clause AND BSD-3-Clause AND Zlib AND blessing AND GPL-3.0-only AND GPL-3.0-only WITH GCC-exception-3.1
AutoReqProv:    no
Requires:       glibc >= 2.28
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
Lets any container select GPUs by NVIDIA_VISIBLE_DEVICES. For hosts such as
Amazon ECS instances, and never for a shared cluster.

%package toolkit-names
Summary:        The programs of gpuhook under the names of NVIDIA's Container Toolkit
License:        MIT
BuildArch:      noarch
Requires:       %{name} = %{version}-%{release}
Conflicts:      nvidia-container-toolkit, nvidia-container-toolkit-base

%description toolkit-names
For engines, CDI specs and scripts that call nvidia-container-runtime, its
hook, nvidia-cdi-hook or nvidia-ctk. Who gets which GPU stays as gpuhook's
settings have it.

%install
"%{builder}" -EsSB "%{packaging}/builder/system.py" "%{folder}" "%{buildroot}" %{version}-%{release}

%post -f "%{packaging}/scripts/installed.sh"

%preun -f "%{packaging}/scripts/removing.sh"

%postun single-tenant -f "%{packaging}/scripts/dockers-hook.sh"

%postun toolkit-names -f "%{packaging}/scripts/dockers-hook.sh"

%files
%license /usr/share/licenses/gpuhook
%doc /usr/share/doc/gpuhook
/usr/bin/gpuhook
/usr/bin/gpuhook-cdi-hook
/usr/bin/gpuhook-hook
/usr/bin/gpuhook-runc
/usr/lib64/gpuhook
/usr/libexec/gpuhook
%dir /etc/gpuhook
%dir /etc/gpuhook/conf.d
%config(noreplace) /etc/gpuhook/config.toml
/usr/lib/systemd/system/gpuhook-*
/usr/lib/systemd/system/multi-user.target.wants/gpuhook-*
/usr/lib/udev/rules.d/90-gpuhook.rules
/usr/share/containers
/usr/share/gpuhook
/usr/share/man/man1/gpuhook*
/usr/share/bash-completion
/usr/share/zsh
/usr/share/fish

%files single-tenant
%config(noreplace) /etc/gpuhook/conf.d/50-single-tenant.toml
/usr/bin/nvidia-container-runtime-hook

%files toolkit-names
/usr/bin/nvidia-*

%changelog
* Fri Jan 08 2027 The gpuhook developers - 0.3.0-1
- See CHANGELOG.md.

* Sat Jan 02 2027 The gpuhook developers - 0.2.0-1
- See CHANGELOG.md.
