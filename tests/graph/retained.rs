//! Retained sizes are what a collection really frees.

use super::*;

#[test]
fn shared_and_weakly_held_objects_are_not_retained_and_softly_held_ones_are() {
    let (mut jvm, mut server) = owners(25, &["-XX:+UseParallelGC"]);
    // With compressed references a box takes 24 bytes, and an array 16 more than its elements.
    let boxed = |cargo: u64| 24 + 16 + cargo;
    let (array_of_two, soft, weak_or_phantom) = (24, 40, 32);
    let expected = [
        ("alone", boxed(1_000_000) + boxed(2_000)),
        ("sharing", boxed(4_000)),
        ("strongly", boxed(7_000) + boxed(6_000)),
        ("weakly", boxed(8_000) + array_of_two + 2 * weak_or_phantom),
        ("softly", boxed(9_000) + soft + boxed(100_000)),
    ];
    let addresses = expected.map(|(name, _)| static_field(&mut jvm, name));
    let answer = server.call("heap.retained", json!({ "addresses": addresses }));
    let retained: Vec<_> =
        items(&answer["objects"]).iter().map(|object| object["retained"].as_u64().unwrap()).collect();
    assert_eq!(retained, expected.map(|(_, bytes)| bytes));

    let plugin = static_field(&mut jvm, "plugin");
    let plugin = server.call("heap.retained", json!({ "addresses": [plugin] }))["objects"][0]["retained"].take();
    assert!((400_000..420_000).contains(&plugin.as_u64().unwrap()), "a class's statics go with its loader: {plugin}");

    let largest = server.call("heap.retained", json!({ "limit": 2 }))["objects"].take();
    assert_eq!(
        (&largest[0]["address"], &largest[0]["why"]["root"]["name"]),
        (&json!(addresses[0]), &json!("Owners.alone"))
    );
    assert_eq!((&largest[1]["type"], &largest[1]["owner"]), (&json!("byte[]"), &json!(addresses[0])));
}

#[test]
fn dropping_an_object_frees_what_it_retained() {
    let mut vm =
        vms::semispace().start(&["s = nodes(50); v = vector(3); v[0] = list(200); v[1] = s; v[2] = \"text\"; gc()"]);
    let bytes = |vm: &mut Subject| -> u64 {
        vm.ask("count()").split(' ').map(|kind| kind.rsplit(':').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    let before = bytes(&mut vm);
    let answer = run(["retained", &vm.arg(), "--root", "v", "--json"]).json();
    vm.run("v = nil; gc()");
    assert_eq!(answer["objects"][0]["retained"], before - bytes(&mut vm));
}
