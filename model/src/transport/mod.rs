//! The transport machine: traffic under faults, and then a healed network on which it must finish.

mod lane;
mod steps;

use std::time::Duration;

use softverbs_api::QpType;
use softverbs_api::raw::Target;
use softverbs_sim::Fault;

use self::lane::{Excuses, Lane, RECEIVE};
use self::steps::{Op, Request, Setup, Step};
use crate::case::Driver;
use crate::stage::{Place, Stage};
use crate::verdict::Verdict;
use crate::wiring::{Bench, QKEY};

pub(crate) struct Run<'a> {
    stage: &'a Stage<'a>,
    /// Declared before the lanes, so that they are dropped before the memory.
    benches: Vec<Bench>,
    places: Vec<Place>,
    dead: Vec<bool>,
    /// An XRC link has no way back.
    lanes: Vec<Option<Lane>>,
    strikes: u32,
}

impl Run<'_> {
    fn excuses(&self, index: usize) -> Excuses {
        let (lane, back) = (&self.lanes[index], self.lanes[index ^ 1].as_ref());
        let failed = [0, 1].map(|end| {
            let Some(lane) = lane else { return false };
            // The lane back fails this lane's responder when it fails, and its requester by an overrun.
            let by_back = match end {
                0 => back.is_some_and(|back| back.doomed),
                _ => back.is_some_and(|back| {
                    back.broken
                        || back.is_busy() && !self.benches[lane.hosts[1]].is_ready(&lane.ends[1])
                }),
            };
            self.dead[lane.hosts[end]] || by_back
        });
        Excuses { strikes: self.strikes, failed }
    }

    fn poll(&mut self) -> Verdict {
        for host in 0..self.benches.len() {
            for wc in self.benches[host].drain()? {
                self.stage.saw(&wc);
                let (index, serial) = ((wc.wr_id >> 17) as usize, (wc.wr_id % RECEIVE) as usize);
                let excuses = self.excuses(index);
                let Some(lane) = &mut self.lanes[index] else {
                    fail!("nothing was posted for {wc:?}")
                };
                let verdict = match wc.wr_id & RECEIVE {
                    0 => lane.sent(serial, &wc, excuses),
                    _ => lane.received(serial, &wc, excuses),
                };
                let why = || self.benches[host].verbs.explain(&wc).map(|why| format!(" ({why})"));
                verdict.map_err(|failure| {
                    failure.about(format_args!("lane {index}{}", why().unwrap_or_default()))
                })?;
            }
        }
        Ok(())
    }

    fn wait(&mut self, time: Duration) -> Verdict {
        self.places[0].host.sleep(time)?;
        self.poll()
    }

    /// A lane whose hosts are both alive, and their benches.
    fn open_lane(&mut self, index: usize) -> Option<(&mut Lane, [&Bench; 2])> {
        let lane = self.lanes[index]
            .as_mut()
            .filter(|lane| lane.hosts.iter().all(|host| !self.dead[*host]))?;
        let benches = lane.hosts.map(|host| &self.benches[host]);
        Some((lane, benches))
    }

    /// Waits for every request to end.
    fn run_out(&mut self) -> Verdict {
        for doubling in 0..14 {
            self.wait(Duration::from_micros(500 << doubling))?;
            if !self.lanes.iter().flatten().any(Lane::is_busy) {
                // What is still in the network must do no harm either.
                return self.wait(Duration::from_secs(2));
            }
        }
        let stuck = self.lanes.iter().position(|lane| lane.as_ref().is_some_and(Lane::is_busy));
        fail!("lane {stuck:?} never finished on a healed network")
    }
}

impl<'a> Driver<'a> for Run<'a> {
    type Setup = Setup;
    type Step = Step;

    fn start(stage: &'a Stage<'a>, setup: &Setup) -> Verdict<Self> {
        stage.simulation()?;
        let places = stage.places(setup.hosts)?;
        let benches =
            places.iter().map(|place| Bench::new(place.open()?)).collect::<Result<_, _>>()?;
        let mut run = Self {
            stage,
            benches,
            places,
            dead: vec![false; setup.hosts],
            lanes: Vec::new(),
            strikes: 0,
        };
        for link in &setup.links {
            let benches = link.hosts.map(|host| &run.benches[host]);
            let responding =
                if link.qp_type == QpType::XrcSend { QpType::XrcRecv } else { link.qp_type };
            let ends = [
                benches[0].create(link.qp_type, link.srq)?,
                benches[1].create(responding, link.srq)?,
            ];
            for (from, to) in [(0, 1), (1, 0)] {
                let path = run.places[link.hosts[from]].path_to(&run.places[link.hosts[to]]);
                benches[from].connect(&ends[from], path, ends[to].num, &link.tuning)?;
                let target = match ends[to].srq.and_then(|srq| srq.srq_num) {
                    Some(srq) => Target::XrcSrq(srq),
                    None if link.qp_type == QpType::Ud => Target::Ud {
                        ah: benches[from].verbs.create_ah(benches[from].pd, &path)?,
                        qp_num: ends[to].num,
                        qkey: QKEY,
                    },
                    None => Target::Connected,
                };
                let lane =
                    Lane::new(run.lanes.len(), *link, [ends[from], ends[to]], target, benches[to]);
                run.lanes.push(Some(lane?).filter(|_| ends[from].qp_type != QpType::XrcRecv));
            }
        }
        run.step(&Step::Trouble(setup.trouble))?;
        Ok(run)
    }

    fn step(&mut self, step: &Step) -> Verdict {
        let simulation = self.stage.simulation()?;
        match *step {
            Step::Post { lane, ref requests } => {
                if let Some((lane, benches)) = self.open_lane(lane) {
                    requests.iter().try_for_each(|request| lane.post(benches, *request))?;
                }
            }
            Step::Stock { lane } => {
                self.open_lane(lane).map_or(Ok(()), |(lane, benches)| lane.stock(benches[1], 1))?
            }
            Step::Wait(time) => self.wait(time)?,
            Step::Trouble(trouble) if trouble.host().is_none_or(|host| !self.dead[host]) => {
                self.strikes = self.strikes.saturating_add(trouble.strikes());
                simulation.inject(trouble.fault(|host| self.places[host].ip()))?;
            }
            Step::Kill { host, crash } if !self.dead[host] => {
                (self.dead[host], self.strikes) = (true, u32::MAX);
                simulation.inject(if crash { Fault::Crash } else { Fault::DeviceFatal }(
                    self.places[host].ip(),
                ))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self) -> Verdict {
        self.wait(Duration::from_micros(20))?;
        self.stage.simulation()?.inject(Fault::Heal)?;
        for lane in self.lanes.iter_mut().flatten().filter(|lane| !self.dead[lane.hosts[1]]) {
            lane.stock(&self.benches[lane.hosts[1]], 0)?;
        }
        self.lanes.iter_mut().flatten().for_each(|lane| lane.abandoned = self.dead[lane.hosts[0]]);
        self.run_out()?;
        for index in 0..self.lanes.len() {
            let Some(lane) = &self.lanes[index] else { continue };
            let verdict = lane.audit(self.excuses(index), !self.dead[lane.hosts[1]]);
            verdict.map_err(|failure| failure.about(format_args!("lane {index}")))?;
        }
        // Every connection that has survived must work as if nothing had happened.
        self.strikes = 0;
        for index in 0..self.lanes.len() {
            if let Some((lane, benches)) = self.open_lane(index)
                && lane.is_reliable()
                && (0..2).all(|end| benches[end].is_ready(&lane.ends[end]))
            {
                lane.post(
                    benches,
                    Request { op: Op::SendWithImm, len: 600, unsignalled: false, early: false },
                )?;
            }
        }
        self.run_out()
    }
}
