// SPDX-License-Identifier: MIT
/* Dresses each of QEMU's ivshmem devices as an A100, well enough for NVIDIA's module to bind it. */
#include <linux/io.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/sizes.h>

static int disguise(struct pci_dev *device)
{
	resource_size_t start = pci_resource_start(device, 2);
	struct resource *window = device->resource[2].parent;
	void __iomem *registers;
	int bar, error = pci_enable_device(device);

	if (error)
		return error;
	registers = ioremap(start, SZ_4K);
	if (!registers)
		return -ENOMEM;
	writel(0x170000a1, registers); /* the chip's two identity registers: a GA100 */
	writel(0x170a1000, registers + 0xa00);
	iounmap(registers);

	/* The driver wants three plain 32-bit windows, with the registers in the first. */
	release_resource(&device->resource[0]);
	release_resource(&device->resource[2]);
	for (bar = 0; bar < 3 && !error; bar++) {
		device->resource[bar] = DEFINE_RES_MEM_NAMED(start + bar * SZ_16M, SZ_16M, "decoy");
		error = request_resource(window, &device->resource[bar]);
	}
	device->vendor = PCI_VENDOR_ID_NVIDIA;
	device->device = 0x20b0;
	device->class = PCI_CLASS_DISPLAY_3D << 8;
	device->irq = 11;
	return error;
}

static int __init start(void)
{
	struct pci_dev *device = NULL;
	int error = 0;

	while (!error && (device = pci_get_device(0x1af4, 0x1110, device)))
		error = disguise(device);
	return error;
}

module_init(start);
MODULE_DESCRIPTION("Decoy GPUs for gpuhook's tests");
MODULE_LICENSE("Dual MIT/GPL");
