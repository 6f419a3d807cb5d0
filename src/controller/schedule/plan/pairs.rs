//! A stage and its gateway are granted together or not at all.
//!
//! Jobs that need one VM could take each that comes free, for ever. So a stage that can have only one of its two keeps that
//! one for the rest of the pass, and later stages stay out of the pool that it lacks. Nothing is held between passes, so no
//! such stage can block another that has a VM.

use super::Planner;
use super::stock::{Stock, Vm, is_among};
use crate::controller::limits::Limit;
use crate::store::schedule::QueuedStage;
use std::collections::HashSet;

/// What the stages that wait for two VMs deny to later ones.
#[derive(Default)]
pub struct Precedence<'a> {
    /// The queues that are closed, to one namespace or to all.
    closed: HashSet<(usize, Option<&'a str>)>,
    /// The pools in which no later job may come to go first, as it would with a kept or a stopped VM.
    awaited: HashSet<&'a str>,
}

impl Precedence<'_> {
    pub fn holds_back(&self, stock: &Stock, queue: usize, stage: &QueuedStage) -> bool {
        let gateway_queue = stage.gateway_pool.as_ref().and_then(|name| stock.queue_named(name));
        let is_closed = |queue| [None, Some(&*stage.namespace)].iter().any(|to| self.closed.contains(&(queue, *to)));
        let own_pool = &stock.pools[queue].queue.pool.name;
        let would_go_first = stage
            .retains_for
            .as_ref()
            .is_some_and(|later| later.iter().chain([own_pool]).any(|pool| self.awaited.contains(&**pool)));
        is_closed(queue) || gateway_queue.is_some_and(is_closed) || (would_go_first && !stage.is_continuing)
    }

    pub fn is_in_force(&self) -> bool {
        !self.awaited.is_empty()
    }
}

/// What comes of taking both VMs on one node, or on any if the bridge spans them.
struct Attempt<'a, 'b> {
    stock: Stock<'a, 'b>,
    nodes: [Option<&'a [String]>; 2],
    vms: [Result<Vm<'a>, Limit>; 2],
}

impl<'a, 'b> Planner<'a, 'b> {
    /// Returns the VMs for a stage and its gateway, from these two queues, if both can be had.
    pub(super) fn serve_pair(
        &mut self,
        queues: [usize; 2],
        stage: &'a QueuedStage,
        may_keep_place: bool,
    ) -> Option<[Vm<'a>; 2]> {
        let attempt = self.best_attempt(queues, stage)?;
        if let [Ok(vm), Ok(gateway)] = attempt.vms {
            self.stock = attempt.stock;
            return Some([vm, gateway]);
        }
        if may_keep_place {
            self.keep_place(queues, stage, attempt);
        }
        None
    }

    /// Prefers the node that lacks least, then the one with most spares, and then the one with most room.
    fn best_attempt(&self, queues: [usize; 2], stage: &'a QueuedStage) -> Option<Attempt<'a, 'b>> {
        let attempt = |nodes: [Option<&'a [String]>; 2]| {
            let mut stock = self.stock.clone();
            let vms = [0, 1].map(|side| stock.take(queues[side], &stage.namespace, nodes[side]));
            Attempt { stock, nodes, vms }
        };
        let [own, other] = queues.map(|queue| &self.stock.pools[queue]);
        if [own, other].iter().all(|side| side.queue.pool.private_network().is_some_and(|network| network.spans_nodes))
        {
            return Some(attempt([stage.nodes.as_deref(), None]));
        }
        let nodes = own.queue.pool.recipe.sources.iter().map(|source| &source.node);
        let is_common = |node: &&String| other.queue.pool.recipe.sources.iter().any(|source| source.node == **node);
        let attempts = nodes.filter(is_common).filter(|node| is_among(node, stage.nodes.as_deref())).map(|node| {
            let attempt = attempt([Some(std::slice::from_ref(node)); 2]);
            let lacking = attempt.vms.iter().filter(|vm| vm.is_err()).count();
            let clones = attempt.vms.iter().flatten().filter(|vm| vm.clone.is_some()).count();
            let load = own.supply.figures.as_ref().map(|figures| figures.load(node, &self.stock.placed));
            ((lacking, clones, own.is_avoided(node), load), attempt)
        });
        attempts.min_by_key(|(rank, _)| *rank).map(|(_, attempt)| attempt)
    }

    fn keep_place(&mut self, queues: [usize; 2], stage: &'a QueuedStage, mut attempt: Attempt<'a, 'b>) {
        // What is only kept for the stage will not come free by itself.
        attempt.stock.placed[self.stock.placed.len()..].iter_mut().for_each(|vm| vm.used = false);
        let lacking = Vec::from_iter(
            (0..2).filter_map(|side| Some((queues[side], attempt.vms[side].err()?, attempt.nodes[side]))),
        );
        // A quota, a failure or a node that is too small could keep a slot idle for long, at the cost of everyone else.
        let comes_soon = |&(queue, limit, nodes): &(usize, Limit, Option<&[String]>)| match limit {
            Limit::Room => !attempt.stock.nodes_worth_waiting_for(queue, nodes).is_empty(),
            limit => matches!(limit, Limit::Slots | Limit::Permits | Limit::Vlans),
        };
        let (soon, late): (Vec<_>, Vec<_>) = lacking.into_iter().partition(comes_soon);
        if late.is_empty() {
            let spares = attempt.vms.iter().flatten().filter(|vm| vm.clone.is_none());
            spares.for_each(|vm| attempt.stock.pools[vm.queue].kept_spares += 1);
            self.stock = attempt.stock;
            for (queue, limit, nodes) in soon {
                self.precedence.closed.insert((queue, None));
                self.precedence.awaited.insert(&self.stock.pools[queue].queue.pool.name);
                self.stock.note_shortage(queue, limit, nodes);
            }
        } else if late.iter().any(|(_, limit, _)| *limit == Limit::Quota) {
            // The namespace's own later jobs must not use up its other quota meanwhile.
            let limited = queues.into_iter().filter(|queue| self.stock.pools[*queue].quota(&stage.namespace).is_some());
            self.precedence.closed.extend(limited.map(|queue| (queue, Some(&*stage.namespace))));
        }
        late.iter().for_each(|&(queue, limit, _)| self.stock.note_shortage(queue, limit, Some(&[])));
        self.stock.pools[queues[0]].shortage.for_jobs.get_or_insert(Limit::Gateway);
    }
}
