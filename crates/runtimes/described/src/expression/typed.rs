//! Parts of an expression while it is compiled, with the DWARF types that give members and elements their places.

use tospace_expression::Binary;
use tospace_heap::suggest;
use tospace_symbols::{Form, Layout, Member, TypeRef};
use tospace_target::Address;

use super::{Compiler, Local, Node};

/// Loads within this many bytes of a cell's start use the bytes that the walker already has.
const HEAD: u64 = 64;
/// Wrappers and pointers that one step looks through. It ends the descent into a type that points to itself.
const WRAPPERS: usize = 16;

#[derive(Clone, Debug)]
pub(super) enum Value {
    Number(Node),
    /// Something in memory that has not been read yet.
    Place(Place),
    /// A place that `as` made. It may be the first of a run.
    Cast(Place),
    /// The address and size of a variable that has no type: an unsigned number if it has the size of one, and else
    /// its address.
    Symbol(Node, u64),
    /// A name, and its address unless every call was inlined.
    Function(String, Option<Address>),
}

#[derive(Clone, Debug)]
pub(super) struct Place {
    address: Node,
    of: TypeRef,
    bits: Option<(u64, u64)>,
}

impl Value {
    pub fn place(address: Node, of: TypeRef) -> Self {
        Self::Place(Place { address, of, bits: None })
    }

    pub fn cast(address: Node, of: TypeRef) -> Self {
        Self::Cast(Place { address, of, bits: None })
    }

    pub fn weight(&self) -> usize {
        match self {
            Self::Number(node) => node.weight(),
            Self::Place(place) | Self::Cast(place) => place.address.weight(),
            Self::Symbol(..) | Self::Function(..) => 1,
        }
    }

    pub fn is_thread_local(&self) -> bool {
        let (Self::Place(Place { address, .. }) | Self::Symbol(address, _)) = self else { return false };
        address.constant().is_none()
    }

    pub fn address(self) -> Result<Node, String> {
        match self {
            Self::Place(place) | Self::Cast(place) => Ok(place.address),
            Self::Symbol(address, _) => Ok(address),
            Self::Number(_) | Self::Function(..) => Err("`&` needs a variable, a member or an element".into()),
        }
    }
}

impl Place {
    fn member(self, member: &Member) -> Self {
        Self { address: self.address.with(Binary::Add, member.offset), of: member.of, bits: member.bits }
    }
}

impl Compiler<'_> {
    pub(super) fn load(&self, address: Node, width: u64) -> Node {
        let from_object = match &address {
            Node::Local(Local::Object) => Some(0),
            Node::Binary(Binary::Add, sum) if sum[0] == Node::Local(Local::Object) => sum[1].constant(),
            _ => None,
        };
        match from_object.map(|offset| offset.wrapping_add(self.header_before)) {
            Some(offset) if offset <= HEAD - width => Node::Head(offset as usize, width as usize),
            _ => Node::Load(Box::new(address), width as usize),
        }
    }

    /// Reads a value. An array gives its address.
    pub(super) fn number(&self, value: Value) -> Result<Node, String> {
        let (place, layout) = match value {
            Value::Number(node) => return Ok(node),
            Value::Symbol(address, size @ (1 | 2 | 4 | 8)) => return Ok(self.load(address, size)),
            Value::Symbol(address, _) => return Ok(address),
            Value::Function(_, Some(address)) => return Ok(Node::Constant(address.0)),
            Value::Function(name, None) => return Err(format!("`{name}` has no address: every call was inlined")),
            Value::Place(place) | Value::Cast(place) => self.unwrapped(place)?,
        };
        let (lowest, width) = place.bits.unwrap_or((0, layout.size.saturating_mul(8)));
        match layout.form {
            Form::Array { .. } => Ok(place.address),
            Form::Record(members) => Err(format!(
                "{} is not a number: take its address with `&`, or one of {}",
                title(&layout.names),
                list(&members)
            )),
            _ if width == 0 || lowest.saturating_add(width) > 64 => {
                Err(format!("{} does not fit in 64 bits", title(&layout.names)))
            }
            form => {
                let mut node = self.load(place.address, (lowest + width).div_ceil(8));
                if place.bits.is_some() {
                    node = node.with(Binary::ShiftRight, lowest).with(Binary::And, u64::MAX >> (64 - width));
                }
                let extends = form == Form::Integer { signed: true } && width < 64;
                Ok(if extends { node.extend_sign(width) } else { node })
            }
        }
    }

    /// The member of a record that only wraps it, as `AtomicUsize`, `NonNull` and `Option<Box<T>>` do.
    fn wrapped<'l>(&self, layout: &'l Layout) -> Option<&'l Member> {
        let Form::Record(members) = &layout.form else { return None };
        let filled = |member: &'l Member| {
            let inner = self.program.layout(member.of).ok()?;
            (inner.size > 0 && inner.form != Form::Record(Vec::new())).then_some((member, inner.size))
        };
        match members.iter().filter_map(filled).collect::<Vec<_>>()[..] {
            [(member, size)] if size == layout.size => Some(member),
            _ => None,
        }
    }

    /// A type without its wrappers. Its names include theirs.
    pub fn bare(&self, of: TypeRef) -> Result<Layout, String> {
        Ok(self.unwrapped(Place { address: Node::Constant(0), of, bits: None })?.1)
    }

    fn unwrapped(&self, mut place: Place) -> Result<(Place, Layout), String> {
        let mut layout = self.program.layout(place.of)?;
        for _ in 0..WRAPPERS {
            let Some(member) = self.wrapped(&layout) else { break };
            place = place.member(member);
            let inner = self.program.layout(place.of)?;
            layout = Layout { names: [layout.names, inner.names].concat(), ..inner };
        }
        Ok((place, layout))
    }

    /// Looks through pointers and wrappers.
    pub(super) fn member(&self, value: Value, name: &str) -> Result<Value, String> {
        let mut place = typed(value, &format!("the member `{name}`"))?;
        let mut passed: Option<(Vec<String>, Vec<Member>)> = None;
        for _ in 0..WRAPPERS {
            let layout = self.program.layout(place.of)?;
            let members = match &layout.form {
                Form::Pointer(Some(target)) => {
                    place = Place { address: self.load(place.address, 8), of: *target, bits: None };
                    continue;
                }
                Form::Record(members) => members,
                _ => break,
            };
            // Rust names the fields of a tuple `__0`, `__1` and so on.
            if let Some(member) = members.iter().find(|it| it.name == name || it.name.strip_prefix("__") == Some(name))
            {
                return Ok(Value::Place(place.member(member)));
            }
            let wrapped = self.wrapped(&layout);
            if wrapped.is_none() || passed.is_none() {
                passed = Some((layout.names.clone(), members.clone()));
            }
            let Some(wrapped) = wrapped else { break };
            place = place.member(wrapped);
        }
        let (names, members) = passed.ok_or_else(|| format!("what comes before `.{name}` is not a struct"))?;
        let near = suggest(name, members.iter().map(|member| member.name.as_str()));
        let advice = near.unwrap_or_else(|| format!("it has {}", list(&members)));
        Err(format!("{} has no member `{name}`: {advice}", title(&names)))
    }

    /// An element of an array or a container, of what a pointer leads to, or of a run that starts at a cast.
    pub(super) fn element(&self, value: Value, index: Node) -> Result<Value, String> {
        let is_cast = matches!(value, Value::Cast(_));
        let whole = typed(value, "an element")?;
        let (place, layout) = self.unwrapped(whole.clone())?;
        let (first, element) = match layout.form {
            Form::Array { element, .. } => (place.address, element),
            Form::Pointer(Some(target)) => (self.load(place.address, 8), target),
            Form::Pointer(None) => return Err("a `void *` has no elements: write `(POINTER as TYPE)[i]`".into()),
            _ => match self.storage(&place, &layout) {
                Some(storage) => storage,
                None if is_cast => (whole.address, whole.of),
                None => return Err(format!("{} is no pointer and no array", title(&layout.names))),
            },
        };
        let offset = index.with(Binary::Multiply, self.program.layout(element)?.size);
        Ok(Value::place(Node::binary(Binary::Add, first, offset), element))
    }

    /// The address and type of the first element of a Rust slice or `Vec`, or of libstdc++'s `vector`.
    fn storage(&self, place: &Place, layout: &Layout) -> Option<(Node, TypeRef)> {
        let paths: [&[&str]; 3] = [&["data_ptr"], &["buf", "inner", "ptr"], &["_M_start"]];
        let follow =
            |path: &[&str]| path.iter().try_fold(Value::Place(place.clone()), |at, it| self.member(at, it).ok());
        let (pointer, bare) = self.unwrapped(typed(paths.into_iter().find_map(follow)?, "").ok()?).ok()?;
        let Form::Pointer(target) = bare.form else { return None };
        // A `Vec` points to bytes, whatever it holds.
        let element = if layout.names.last()?.starts_with("Vec<") { layout.argument } else { target };
        Some((self.load(pointer.address, 8), element?))
    }

    pub(super) fn length(&self, value: Value) -> Result<u64, String> {
        match self.unwrapped(typed(value, "a length")?)?.1.form {
            Form::Array { length: Some(length), .. } => Ok(length),
            _ => Err("`length` needs an array whose length is declared".into()),
        }
    }
}

fn typed(value: Value, wanted: &str) -> Result<Place, String> {
    match value {
        Value::Place(place) | Value::Cast(place) => Ok(place),
        _ => Err(format!(
            "only a value with a DWARF type has {wanted}: write `(ADDRESS as TYPE)`, or `u64(ADDRESS + OFFSET)`"
        )),
    }
}

fn title(names: &[String]) -> String {
    names.first().map_or_else(|| "this type".into(), |name| format!("`{name}`"))
}

fn list(members: &[Member]) -> String {
    members.iter().take(20).map(|member| member.name.as_str()).collect::<Vec<_>>().join(", ")
}
