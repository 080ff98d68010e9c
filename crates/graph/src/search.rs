//! Breadth-first searches that choose, of all the paths to an object, the one that best explains it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tospace_heap::HeapError;
use tospace_job::Job;
use tospace_protocol::RootClass;

use crate::column::Column;
use crate::{Graph, Node, Stride, WEAK, bit};

/// A path from a static field is preferred to one from an unnamed root unless it is this many links longer.
const STATIC_ALLOWANCE: usize = 4;
/// The other lasting roots join the search from statics and globals at this depth, or a long list would delay them.
const NAMED_DEPTH: u32 = 32;
/// Nodes of the queue that are loaded into the cache at once.
const PREFETCHED: usize = 64;

/// A search that goes only as far as it has been asked to.
struct Frontier {
    /// For each node: 0 if not yet reached, [`WEAK`] plus the index of its root, or 1 plus the node that reached it.
    via: Column<u32>,
    queue: Column<Node>,
    head: usize,
    tail: usize,
}

impl Frontier {
    fn new(nodes: usize) -> Result<Self, HeapError> {
        Ok(Self { via: Column::sparse(nodes)?, queue: Column::zeroed(nodes)?, head: 0, tail: 0 })
    }

    #[inline(always)]
    fn reach(&mut self, node: Node, via: u32) {
        if node < WEAK && self.via[node as usize] == 0 {
            self.via[node as usize] = via;
            self.enqueue(node);
        }
    }

    #[inline(always)]
    fn enqueue(&mut self, node: Node) {
        self.queue[self.tail] = node;
        self.tail += 1;
    }

    #[inline]
    fn next(&mut self, job: &Job) -> Result<Option<Node>, HeapError> {
        if self.head == self.tail {
            return Ok(None);
        }
        if self.head.is_multiple_of(1 << 16) {
            job.advance("searching from the roots", self.head as u64, self.via.len() as u64)?;
        }
        self.head += 1;
        Ok(Some(self.queue[self.head - 1]))
    }

    /// Loads what the next nodes will need. In this loop the cache misses overlap; the search's branches keep them apart.
    fn prefetch(&self, graph: &Graph) {
        let (first, targets, via) = (&graph.first[..], &graph.targets[..], &self.via[..]);
        let via_of = |edge: u32| targets.get(edge as usize).and_then(|&to| via.get(to as usize)).map_or(0, |&it| it);
        let nodes = &self.queue[self.head..self.tail.min(self.head + PREFETCHED)];
        let edges = nodes.iter().map(|&node| first[node as usize]);
        std::hint::black_box(edges.fold(0, |sum, edge| sum ^ via_of(edge) ^ via_of(edge.wrapping_add(1))));
    }

    #[inline]
    fn step_back(&self, node: Node) -> Option<Origin> {
        match self.via[node as usize] {
            0 => None,
            via if via < WEAK => Some(Origin::Node(via - 1)),
            via => Some(Origin::Root((via - WEAK) as usize)),
        }
    }

    fn route(&self, goal: Node) -> Option<Route> {
        let mut nodes = vec![goal];
        loop {
            match self.step_back(nodes[nodes.len() - 1])? {
                Origin::Node(node) => nodes.push(node),
                Origin::Root(root) => {
                    nodes.reverse();
                    return Some(Route { root, nodes });
                }
            }
        }
    }
}

/// What reached a node.
pub(crate) enum Origin {
    Root(usize),
    Node(Node),
}

pub(crate) struct Route {
    /// An index of [`Graph::roots`].
    pub root: usize,
    /// From the root's object to the goal.
    pub nodes: Vec<Node>,
}

/// The search from the true roots.
///
/// It exhausts each of these before it takes the next: statics and globals, other lasting roots, each frame from the
/// outermost, soft references, and conservative roots. So a path blames what would keep the object longest.
pub(crate) struct Search {
    frontier: Frontier,
    /// The roots that have been queued.
    roots: usize,
    /// While only statics and globals are searched from: the depth reached, and where that level ends in the queue.
    level: Option<(u32, usize)>,
    /// Soft edges that were met and not yet followed, each as its source and target.
    soft: Vec<(Node, Node)>,
    /// From the static fields of classes that can be unloaded, which are no roots. Made when it is first needed.
    from_statics: Option<Frontier>,
}

impl Search {
    pub fn new(graph: &Graph) -> Result<Self, HeapError> {
        let mut frontier = Frontier::new(graph.len())?;
        // A thread or a class that is itself a root is named as one, though a static field may lead to it too.
        let lasting = graph.roots.iter().enumerate().take_while(|(_, (_, root))| root.class() <= RootClass::Lasting);
        for (index, &(node, _)) in lasting {
            if frontier.via[node as usize] == 0 {
                frontier.via[node as usize] = WEAK | index as u32;
            }
        }
        Ok(Self { frontier, roots: 0, level: Some((0, 0)), soft: Vec::new(), from_statics: None })
    }

    /// Gives the queue its next sources. False if there are none left.
    fn refill(&mut self, graph: &Graph) -> bool {
        let rest = &graph.roots[self.roots..];
        let class = rest.first().map(|(_, root)| root.class());
        if class.is_none_or(|class| class == RootClass::Conservative) && !self.soft.is_empty() {
            self.soft.drain(..).for_each(|(source, target)| self.frontier.reach(target, source + 1));
            return true;
        }
        if class != Some(RootClass::Named) {
            self.level = None;
        }
        let most = if class == Some(RootClass::Frame) { 1 } else { usize::MAX };
        for &(node, _) in rest.iter().take_while(|(_, root)| Some(root.class()) == class).take(most) {
            let via = WEAK | self.roots as u32;
            if self.frontier.via[node as usize] == via {
                self.frontier.enqueue(node);
            }
            self.frontier.reach(node, via);
            self.roots += 1;
        }
        class.is_some()
    }

    /// Follows the edges of one node, or takes the next sources. False if there is nothing left to do.
    #[inline(always)]
    fn step(&mut self, graph: &Graph, job: &Job) -> Result<bool, HeapError> {
        match self.level {
            Some((NAMED_DEPTH, _)) if self.next_class(graph) == Some(RootClass::Lasting) => {
                return Ok(self.refill(graph));
            }
            Some((NAMED_DEPTH, _)) => self.level = None,
            Some((depth, end)) if end == self.frontier.head && end < self.frontier.tail => {
                self.level = Some((depth + 1, self.frontier.tail))
            }
            _ => {}
        }
        if self.frontier.head.is_multiple_of(PREFETCHED) {
            self.frontier.prefetch(graph);
        }
        match self.frontier.next(job)? {
            Some(node) if bit(&graph.has_soft, node as usize) => {
                for edge in graph.edges(node) {
                    match graph.targets[edge] {
                        target if graph.is_soft(edge) => self.soft.push((node, target)),
                        target => self.frontier.reach(target, node + 1),
                    }
                }
            }
            Some(node) => {
                for &target in &graph.targets[graph.edges(node)] {
                    self.frontier.reach(target, node + 1);
                }
            }
            None => return Ok(self.refill(graph)),
        }
        Ok(true)
    }

    fn next_class(&self, graph: &Graph) -> Option<RootClass> {
        graph.roots.get(self.roots).map(|(_, root)| root.class())
    }

    /// What reached `goal`; `None` if it is unreachable.
    #[inline]
    pub fn origin(&mut self, graph: &Graph, goal: Node, job: &Job) -> Result<Option<Origin>, HeapError> {
        if self.frontier.via[goal as usize] == 0 {
            self.run_to(graph, goal, job)?;
        }
        Ok(self.frontier.step_back(goal))
    }

    fn run_to(&mut self, graph: &Graph, goal: Node, job: &Job) -> Result<(), HeapError> {
        while self.frontier.via[goal as usize] == 0 && self.step(graph, job)? {}
        Ok(())
    }

    /// Goes on until `stop` is set. It takes no root past the lasting ones, since the search from static fields ends
    /// at the roots that this one has taken, and no route may depend on timing.
    fn run_ahead(&mut self, graph: &Graph, stop: &AtomicBool) -> Result<(), HeapError> {
        let unreported = Job::default();
        while !stop.load(Relaxed)
            && (self.frontier.head < self.frontier.tail
                || self.next_class(graph).is_some_and(|class| class <= RootClass::Lasting))
        {
            self.step(graph, &unreported)?;
        }
        Ok(())
    }

    fn shortest(&mut self, graph: &Graph, goal: Node, job: &Job) -> Result<Option<Route>, HeapError> {
        self.origin(graph, goal, job)?;
        Ok(self.frontier.route(goal))
    }

    /// The shortest route from the best kind of root, or one through a static field that is little longer from there.
    pub fn route(&mut self, graph: &Graph, goal: Node, job: &Job) -> Result<Option<Route>, HeapError> {
        let Some(route) = self.shortest(graph, goal, job)? else { return Ok(None) };
        let holds = |pair: &[Node]| graph.statics.binary_search_by_key(&(pair[0], pair[1]), |it| it.edge()).is_ok();
        if graph.statics.is_empty() || route.nodes.len() == 1 || route.nodes.windows(2).any(holds) {
            return Ok(Some(route));
        }
        let class = graph.roots[route.root].1.class();
        let longest = route.nodes.len() + if class == RootClass::Named { 0 } else { STATIC_ALLOWANCE };
        let Some(tail) = self.route_from_static(graph, goal, longest, job)? else { return Ok(Some(route)) };
        let Some(mut whole) = self.shortest(graph, graph.statics[tail.root].class, job)? else {
            return Ok(Some(route));
        };
        // The class must not owe its life to the goal, nor be held less firmly than the goal is.
        let is_circular = tail.nodes.iter().take(1000).chain([&goal]).any(|node| whole.nodes.contains(node));
        let is_weaker = graph.roots[whole.root].1.class() > class.max(RootClass::Lasting)
            || whole.nodes.windows(2).any(|pair| graph.is_only_soft(pair[0], pair[1]));
        whole.nodes.extend(tail.nodes);
        Ok(Some(if is_circular || is_weaker { route } else { whole }))
    }

    /// A route of at most `longest` nodes through strong fields, whose `root` is an index of [`Graph::statics`].
    fn route_from_static(
        &mut self,
        graph: &Graph,
        goal: Node,
        longest: usize,
        job: &Job,
    ) -> Result<Option<Route>, HeapError> {
        let frontier = match &mut self.from_statics {
            Some(frontier) => frontier,
            none => {
                let frontier = none.insert(Frontier::new(graph.len())?);
                (0..).zip(&graph.statics).for_each(|(index, it)| frontier.reach(it.target, WEAK | index));
                frontier
            }
        };
        while frontier.via[goal as usize] == 0 {
            let Some(node) = frontier.next(job)? else { break };
            let is_root = self.frontier.via[node as usize] >= WEAK;
            let has_soft = bit(&graph.has_soft, node as usize);
            for edge in graph.edges(node).filter(|_| !is_root) {
                if graph.strides[edge] != Stride::IMPLICIT && !(has_soft && graph.is_soft(edge)) {
                    frontier.reach(graph.targets[edge], node + 1);
                }
            }
        }
        Ok(frontier.route(goal).filter(|route| route.nodes.len() <= longest))
    }
}

impl Graph {
    pub(crate) fn search<T>(&self, ask: impl FnOnce(&mut Search) -> Result<T, HeapError>) -> Result<T, HeapError> {
        match &mut *self.search.lock() {
            Some(search) => ask(search),
            none => ask(none.insert(Search::new(self)?)),
        }
    }

    /// Runs the search on another core for as long as `work` takes, which must not use it.
    pub(crate) fn searching_beside<T>(&self, work: impl FnOnce() -> T) -> T {
        let stop = AtomicBool::new(false);
        rayon::in_place_scope(|scope| {
            // Whoever asks for a path meets the same failure.
            scope.spawn(|_| drop(self.search(|search| search.run_ahead(self, &stop))));
            let result = work();
            stop.store(true, Relaxed);
            result
        })
    }

    fn is_soft(&self, edge: usize) -> bool {
        self.soft.binary_search(&(edge as u32)).is_ok()
    }

    /// Whether no strong edge leads from one node to the next on a path.
    pub(crate) fn is_only_soft(&self, source: Node, target: Node) -> bool {
        bit(&self.has_soft, source as usize)
            && self.edges(source).all(|edge| self.targets[edge] != target || self.is_soft(edge))
    }
}
