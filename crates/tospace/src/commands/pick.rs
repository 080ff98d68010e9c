//! Choosing objects: by address, by name, by type or by root.

use tospace_protocol::*;

use crate::context::{Answer, Context, Result};
use crate::object_arg::ObjectArg;
use crate::output::remark;
use crate::target::invalid;
use crate::text::count;

/// How many instances `--type` picks unless told.
const INSTANCES: u64 = 1000;

#[derive(clap::Args, Clone, Default)]
pub struct Search {
    /// In place of ADDR: by type
    #[arg(long = "type", value_name = "TYPE", group = "choice")]
    pub type_name: Option<String>,
    /// In place of ADDR: the object that a static or global holds, such as Shop.orders
    #[arg(long, value_name = "NAME", group = "choice")]
    pub root: Option<String>,
}

/// Any number of objects.
#[derive(clap::Args, Default)]
pub struct Pick {
    /// An address as gdb or a crash log prints it, a C symbol, or a path such as 'App.CACHE["k"].tags'; 0x…@gc is
    /// refused if objects may have moved since
    #[arg(value_name = "ADDR", group = "choice")]
    pub objects: Vec<ObjectArg>,
    #[command(flatten)]
    pub search: Search,
    /// Take at most this many instances of the type [default: 1000]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
}

/// One object: of a type, the first instance.
#[derive(clap::Args)]
pub struct PickOne {
    /// An address as gdb or a crash log prints it, a C symbol, or a path such as 'App.CACHE["k"].tags'; 0x…@gc is
    /// refused if objects may have moved since
    #[arg(value_name = "ADDR", group = "choice")]
    object: Option<ObjectArg>,
    #[command(flatten)]
    search: Search,
}

impl From<PickOne> for Pick {
    fn from(one: PickOne) -> Self {
        // As a path, a name that fits several roots is refused.
        let objects = one.object.into_iter().chain(one.search.root.map(|root| ObjectArg::Path(root, None))).collect();
        Self { objects, search: Search { root: None, ..one.search }, limit: Some(1) }
    }
}

impl PickOne {
    pub fn for_graph(self, cx: &mut Context) -> Result<GraphParams> {
        let pick = Pick::from(self);
        let RetainedParams { addresses, handles, type_name, root, gc, .. } =
            pick.require_some().and(pick.for_graph(cx))?;
        let (address, handle) = (addresses.and_then(|mut it| it.pop()), handles.and_then(|mut it| it.pop()));
        Ok(GraphParams { address, handle, type_name, root, gc, heap: None })
    }

    /// The path or the root that names it, if one does.
    pub fn path(&self) -> Option<(&str, Option<u64>)> {
        match &self.object {
            Some(ObjectArg::Path(path, gc)) => Some((path, *gc)),
            _ => self.search.root.as_deref().map(|root| (root, None)),
        }
    }

    pub fn ask<T>(self, cx: &mut Context, ask: impl FnOnce(&mut Context, AddressParams) -> Result<T>) -> Result<T> {
        Pick::from(self).ask(cx, |cx, picked| ask(cx, AddressParams { address: picked.addresses[0], gc: picked.gc }))
    }
}

impl Pick {
    fn is_search(&self) -> bool {
        self.search.type_name.is_some() || self.search.root.is_some()
    }

    fn require_some(&self) -> Result {
        let is_empty = self.objects.is_empty() && !self.is_search();
        if is_empty { Err(invalid("say which object: give an address, --type TYPE or --root NAME")) } else { Ok(()) }
    }

    /// Gives `ask` the addresses, at least one, within the pause in which they were picked.
    pub fn ask<T>(&self, cx: &mut Context, ask: impl FnOnce(&mut Context, AddressesParams) -> Result<T>) -> Result<T> {
        self.require_some()?;
        let is_lookup = self.is_search() || self.objects.iter().any(|object| !matches!(object, ObjectArg::Address(..)));
        let pick_and_ask = |cx: &mut Context| {
            let picked = if self.is_search() { self.find(cx)? } else { self.addresses(cx)? };
            Ok((picked.addresses.len(), ask(cx, picked)?))
        };
        let (picked, answer) = if is_lookup { cx.while_paused(pick_and_ask) } else { pick_and_ask(cx) }?;
        self.note_cut(picked);
        Ok(answer)
    }

    fn find(&self, cx: &mut Context) -> Result<AddressesParams> {
        let Search { type_name, root } = &self.search;
        let limit = Some(self.limit.unwrap_or(INSTANCES));
        let params = FindParams { type_name: type_name.clone(), root: root.clone(), limit, ..Default::default() };
        let found = cx.call::<methods::HeapFind>(params.clone())?;
        Ok(AddressesParams { gc: Some(found.gc), addresses: found.answer.some(&params)? })
    }

    fn addresses(&self, cx: &mut Context) -> Result<AddressesParams> {
        let address = |object: &ObjectArg| match *object {
            ObjectArg::Held(number) => address_of(cx, number),
            ObjectArg::Path(ref path, gc) => pointee(&evaluate(cx, path, gc)?.get()?.value),
            ObjectArg::Address(address, _) => Ok(address),
        };
        Ok(AddressesParams { gc: self.gc()?, addresses: self.objects.iter().map(address).collect::<Result<_>>()? })
    }

    /// The collection that the addresses say they are from.
    fn gc(&self) -> Result<Option<u64>> {
        Stamp::common(self.objects.iter().filter_map(|object| match *object {
            ObjectArg::Address(_, gc) | ObjectArg::Path(_, gc) => gc,
            ObjectArg::Held(_) => None,
        }))
    }

    /// For the graph's methods, which find the objects themselves so that their pause can end before the analysis.
    pub fn for_graph(&self, cx: &mut Context) -> Result<RetainedParams> {
        let (mut addresses, mut handles) = (Vec::new(), Vec::new());
        let (Search { type_name, mut root }, mut gc) = (self.search.clone(), self.gc()?);
        for object in &self.objects {
            match *object {
                ObjectArg::Path(ref path, _) if self.objects.len() == 1 && held_in(path).next().is_none() => {
                    root = Some(path.clone());
                }
                ObjectArg::Path(ref path, _) => {
                    let evaluated = evaluate(cx, path, gc)?.get()?;
                    addresses.push(pointee(&evaluated.value)?);
                    gc = Some(evaluated.gc);
                }
                ObjectArg::Held(number) => handles.push(cx.names.handle(number)?),
                ObjectArg::Address(address, _) => addresses.push(address),
            }
        }
        let limit = self.limit.or(type_name.as_ref().map(|_| INSTANCES));
        Ok(RetainedParams {
            addresses: Some(addresses),
            handles: Some(handles),
            type_name,
            root,
            limit,
            gc,
            ..Default::default()
        })
    }

    /// Says so if the default limit may have left instances out.
    pub fn note_cut(&self, picked: usize) {
        if self.search.type_name.is_some() && self.limit.is_none() && picked as u64 == INSTANCES {
            remark(format_args!("took the first {} instances: --limit N takes more", count(INSTANCES)));
        }
    }
}

/// The numbers in the words of an expression that have the form `$1`.
fn held_in(expression: &str) -> impl Iterator<Item = usize> {
    let unquoted = expression.split('"').step_by(2);
    let words = unquoted.flat_map(|part| part.split(|it: char| !it.is_alphanumeric() && it != '$' && it != '_'));
    words.filter_map(|word| word.strip_prefix('$')?.parse().ok())
}

/// The value of an expression, in which `$1` is a held object.
pub fn evaluate(cx: &mut Context, expression: &str, gc: Option<u64>) -> Result<Answer<At<Evaluated>>> {
    let handles = held_in(expression).map(|number| Ok((format!("${number}"), cx.names.handle(number)?)));
    let handles = Some(handles.collect::<Result<_>>()?);
    cx.ask::<methods::ObjectEvaluate>(EvaluateParams { expression: expression.into(), handles, gc })
}

/// The object that a value points to.
pub fn pointee(field: &Field) -> Result<Address> {
    let address = field.value.as_str().filter(|_| field.pointer).and_then(|address| address.parse().ok());
    address.ok_or_else(|| Error::new(ErrorKind::NoObject, format!("{} is {}, not an object", field.name, field.value)))
}

fn address_of(cx: &mut Context, number: usize) -> Result<Address> {
    let handles = vec![cx.names.handle(number)?];
    let held = cx.call::<methods::RefGet>(HandlesParams { handles })?.answer.refs.pop().unwrap_or_default();
    held.address.filter(|_| !matches!(held.status, ObjectStatus::Dead | ObjectStatus::Lost)).ok_or_else(|| {
        Error::new(ErrorKind::NoObject, format!("${number} is {}: `history ${number}` says where it was", held.status))
    })
}

/// Takes hold of the picked objects and names them. If an address has no object, none is newly held.
pub fn hold(cx: &mut Context, pick: &Pick) -> Result<At<Refs>> {
    cx.while_paused(|cx| {
        pick.ask(cx, |cx, picked| {
            let made = cx.call::<methods::RefMake>(picked.clone())?.answer.handles;
            let missing = made.iter().position(Option::is_none).map(|index| picked.addresses[index]);
            let mut seen = std::collections::HashSet::new();
            let mut handles: Vec<_> = made.into_iter().flatten().filter(|it| seen.insert(it.clone())).collect();
            if let Some(address) = missing {
                handles.retain(|handle| !cx.names.contains(handle));
                cx.call::<methods::RefRelease>(HandlesParams { handles })?;
                let message = format!("there is no object at {address}: `status` says what is there");
                return Err(Error::new(ErrorKind::NoObject, message));
            }
            let held = cx.call::<methods::RefGet>(HandlesParams { handles })?;
            held.refs.iter().for_each(|it| cx.names.add(&it.handle, &it.type_name));
            Ok(held)
        })
    })
}
