//! The QP machine: the model predicts each step, the device runs it, and the two must agree.
//!
//! | File | Job |
//! |---|---|
//! | `steps` | defines the steps, as data |
//! | `table`, `model`, `memory`, `traffic` | predict what each step does |
//! | `objects`, `moves`, `posts` | turn steps into calls |
//! | `checks` | compares the device's states, events, completions and memory with the model's |
//! | `barrier` | waits for packets in flight, in real time |

mod barrier;
mod checks;
mod memory;
mod model;
mod moves;
mod objects;
mod posts;
mod steps;
pub(crate) mod table;
mod traffic;

use softverbs_api::raw::{FlowHandle, QpHandle};
use softverbs_api::{Access, Mtu};

use self::barrier::Barrier;
use self::model::Model;
use self::objects::Device;
use self::steps::{Backing, QPS, REGIONS, Setup, Step};
use crate::case::Runner;
use crate::harness::Harness;
use crate::quirk::Quirk;
use crate::verdict::Verdict;

pub(crate) struct Run<'a> {
    harness: &'a Harness<'a>,
    model: Model,
    /// The barrier is `None` in a simulation. It holds the contexts, so it is declared before the
    /// devices, whose memory must outlive them.
    barrier: Option<Barrier>,
    devices: [Device; 2],
    handles: [Option<(QpHandle, Option<FlowHandle>)>; QPS],
    /// The number that each QP has, or last had.
    numbers: [u32; QPS],
    mtu: Mtu,
    psn: u32,
    /// The last number given to a request, a QP or the contents of a region.
    serial: u64,
}

impl Run<'_> {
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Applies a step to the model and returns the prediction. Returns `None`, and leaves the model
    /// unchanged, if the step involves a quirk that the subject avoids.
    fn predict<T>(&mut self, step: impl FnOnce(&mut Model) -> T) -> Option<T> {
        let mut next = self.model.clone();
        next.quirks = Default::default();
        // A send that waits for a receive has packets in flight, whatever the step does to it.
        next.busy = next.qps.iter().flatten().any(|qp| !qp.sends.is_empty());
        let answer = step(&mut next);
        next.run_requests();
        if next.quirks.intersects(self.harness.avoided()) {
            self.harness.coverage().skipped += u64::from(!next.quirks.has(Quirk::Open));
            return None;
        }
        self.model = next;
        Some(answer)
    }
}

impl<'a> Runner<'a> for Run<'a> {
    type Setup = Setup;
    type Step = Step;

    fn start(harness: &'a Harness<'a>, setup: &Setup) -> Verdict<Self> {
        let (endpoints, mut model) = (harness.endpoints(2)?, Model::default());
        let mut device = |side: usize| {
            Device::new(harness, &endpoints[side], &endpoints[side ^ 1], &mut model.sides[side])
        };
        let devices = [device(0)?, device(1)?];
        let barrier = (!harness.is_simulated()).then(|| Barrier::new(&devices)).transpose()?;
        let mtu = setup.mtu.min(endpoints[0].port.active_mtu);
        let (handles, numbers) = ([None; QPS], [0x77; QPS]);
        let mut run = Self {
            harness,
            model,
            barrier,
            devices,
            handles,
            numbers,
            mtu,
            psn: setup.psn,
            serial: 0,
        };
        for index in 0..2 * REGIONS {
            let access = Access::READ_WRITE_ATOMIC | Access::MW_BIND;
            run.register(index % 2, index / 2, Backing::Plain, access, false)?;
        }
        (0..QPS).try_for_each(|qp| run.create(qp, setup.configs[qp]))?;
        (0..QPS / 2).try_for_each(|pair| run.connect(pair, &setup.values))?;
        Ok(run)
    }

    fn step(&mut self, step: &Step) -> Verdict {
        match *step {
            Step::Send { qp, ref requests } => self.send(qp, requests),
            Step::Receive { qp, count, span } => self.receive(qp, count, span),
            Step::Poll { side, cq, most } => self.poll(side, cq, most),
            Step::Connect { pair, ref values } => self.connect(pair, values),
            Step::Modify { qp, from, to, optional, flaw, ref values } => {
                from.map_or(Ok(()), |from| self.reach(qp, from, values))?;
                self.modify(qp, to, optional, flaw, values)
            }
            Step::Create { qp, config } => self.create(qp, config),
            Step::Destroy { qp } => self.destroy(qp),
            Step::Register { side, region, backing, access, other_pd } => {
                self.register(side, region, backing, access, other_pd)
            }
            Step::Reregister { side, region, access, other_pd } => {
                self.reregister(side, region, access, other_pd)
            }
            Step::Deregister { side, region } => self.deregister(side, region),
            Step::Bind { qp, span, access } => self.bind(qp, span, access),
            Step::Arm { side, cq, solicited_only } => self.arm(side, cq, solicited_only),
            Step::ResizeCq { side, cq, too_small } => self.resize_cq(side, cq, too_small),
            Step::LimitSrq { qp, limit } => self.limit_srq(qp, limit),
        }
    }

    fn finish(&mut self) -> Verdict {
        self.model.busy = true;
        self.check()?;
        self.poll_all()?;
        self.barrier.take().map(Barrier::destroy).transpose()?;
        self.tear_down()
    }
}
