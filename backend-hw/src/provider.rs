//! Lists and opens the machine's devices.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use softverbs_abi::c::ibv_device;
use softverbs_abi::convert::read_text;
use softverbs_api::raw::{Cm, Flag, Provider, Verbs, Waitable};
use softverbs_api::{DeviceInfo, Error, ErrorKind, GidEntry, GidType, Result};

use crate::cm::KernelCm;
use crate::device::Device;
use crate::driver::{Driver, Identify};
use crate::failure::Verb;
use crate::library::{Ibverbs, Rdmacm};
use crate::wait;

/// Returns the machine's own RDMA stack.
///
/// # Errors
///
/// Fails with `NotFound` if libibverbs cannot be loaded or the machine has no RDMA device. The
/// message says which, and what to do.
pub fn provider() -> Result<Arc<dyn Provider>> {
    let hardware = Hardware::new(Ibverbs::get()?, Rdmacm::get, Driver::identify);
    if hardware.devices()?.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, no_device()));
    }
    Ok(Arc::new(hardware))
}

/// Explains why libibverbs lists no device.
fn no_device() -> &'static str {
    if std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut dir| dir.next().is_some()) {
        "the kernel has an RDMA device, but libibverbs cannot use it; install its user-space \
         driver (ibverbs-providers), load ib_uverbs, and in a container pass /dev/infiniband in"
    } else {
        "this machine has no RDMA device; load the NIC's RDMA driver, add Soft-RoCE with `rdma link \
         add rxe0 type rxe netdev INTERFACE`, or choose the emulator, which is backend udp"
    }
}

pub(crate) struct Hardware {
    lib: &'static Ibverbs,
    load_rdmacm: fn() -> Result<&'static Rdmacm>,
    identify: Identify,
    start: Instant,
    cm: OnceLock<Arc<KernelCm>>,
}

impl std::fmt::Debug for Hardware {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hardware").finish_non_exhaustive()
    }
}

impl Hardware {
    pub fn new(
        lib: &'static Ibverbs,
        load_rdmacm: fn() -> Result<&'static Rdmacm>,
        identify: Identify,
    ) -> Self {
        Self { lib, load_rdmacm, identify, start: Instant::now(), cm: OnceLock::new() }
    }

    fn kernel_cm(&self) -> Result<&Arc<KernelCm>> {
        let lib = (self.load_rdmacm)()?;
        Ok(self.cm.get_or_init(|| Arc::new(KernelCm::new(lib))))
    }

    /// Calls `visit` with each device and its name. The pointers are valid during the call.
    fn with_devices<T>(
        &self,
        visit: impl FnOnce(Vec<(String, *mut ibv_device)>) -> Result<T>,
    ) -> Result<T> {
        let mut count = 0;
        // SAFETY: the argument points to an integer.
        let list = || unsafe { (self.lib.ibv_get_device_list)(&mut count) };
        let list = match Verb::plain("get_device_list").create(list) {
            // The kernel has no RDMA support loaded.
            Err(error) if error.kind() == ErrorKind::Unsupported => return visit(Vec::new()),
            list => list?,
        };
        // SAFETY: the list holds `count` devices, which live until it is freed.
        unsafe {
            let devices = (0..count as usize).map(|at| *list.add(at));
            let result =
                visit(devices.map(|device| (read_text(&(*device).name), device)).collect());
            (self.lib.ibv_free_device_list)(list);
            result
        }
    }
}

// SAFETY: each `open` makes a new context, which only the caller gets.
unsafe impl Provider for Hardware {
    fn backend(&self) -> &'static str {
        "hw"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let describe = |(name, device)| {
            let mut info = DeviceInfo::default();
            // SAFETY: the device list is not freed during this call.
            info.guid = u64::from_be(unsafe { (self.lib.ibv_get_device_guid)(device) });
            info.name = name;
            info
        };
        self.with_devices(|devices| Ok(devices.into_iter().map(describe).collect()))
    }

    fn open(&self, name: &str) -> Result<Arc<dyn Verbs>> {
        self.with_devices(|devices| match devices.iter().find(|device| device.0 == name) {
            Some(&(_, device)) => {
                // SAFETY: the device list is not freed during this call.
                Ok(Arc::new(unsafe { Device::open(self.lib, name, device, self.identify) }?) as _)
            }
            None => {
                let names: Vec<_> = devices.into_iter().map(|device| device.0).collect();
                let why = format!("there is no device {name:?}; this machine has {names:?}");
                Err(Error::new(ErrorKind::NotFound, why).in_verb("open_device"))
            }
        })
    }

    fn cm(&self) -> Result<Arc<dyn Cm>> {
        Ok(self.kernel_cm()?.clone())
    }

    fn ip(&self, device: &str, gid: &GidEntry) -> Result<IpAddr> {
        // iWARP and EFA also give their GIDs this type.
        if gid.gid_type != GidType::IB {
            return Ok(gid.gid.to_ip());
        }
        self.kernel_cm()?.ip_of(device, gid.port)?.ok_or_else(|| {
            let why = format!(
                "{device} has no IP address; give its network interface one (on InfiniBand, an \
                 IPoIB interface), or exchange Endpoints without the connection manager, as on EFA"
            );
            Error::new(ErrorKind::AddrNotAvailable, why)
        })
    }

    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn flag(&self, _name: &str) -> Result<Arc<dyn Flag>> {
        Ok(Arc::new(wait::PipeFlag::new()?))
    }

    fn wait(&self, on: &[&dyn Waitable], timeout: Option<Duration>) -> Result<Option<usize>> {
        wait::wait(on, timeout)
    }
}
