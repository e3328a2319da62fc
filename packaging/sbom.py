"""usage: sbom.py SHARE. Writes SHARE/gpuhook/sbom.cdx.json from SHARE/licenses/COMPONENTS.

The binaries are stripped, so a scanner could not tell their versions. The build knows them.
"""

import sys
from pathlib import Path

from cyclonedx.contrib.license.factories import LicenseFactory
from cyclonedx.model import ExternalReference, ExternalReferenceType, XsUri
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType
from cyclonedx.output.json import JsonV1Dot6
from packageurl import PackageURL


def component(name, version, licence, address):
    part = Component(name=name, version=version, bom_ref=name)
    part.licenses.add(LicenseFactory().make_from_string(licence))
    if address:
        kind = "conda" if address.endswith(".conda") else "pypi"
        part.purl = PackageURL(kind, name=name, version=version)
        source = ExternalReference(type=ExternalReferenceType.DISTRIBUTION, url=XsUri(address))
        part.external_references.add(source)
    return part


share = Path(sys.argv[1])
rows = (line.split("\t") for line in (share / "licenses/COMPONENTS").read_text().splitlines())
ours, *others = (component(*row) for row in rows)
ours.type = ComponentType.APPLICATION
bom = Bom(components=others)
bom.metadata.component = ours
bom.register_dependency(ours, others)
(share / "gpuhook/sbom.cdx.json").write_text(JsonV1Dot6(bom).output_as_string(indent=2))
