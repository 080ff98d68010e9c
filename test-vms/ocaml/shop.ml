(* A subject that takes orders by lines, and answers each with one line. See [obey]. *)

(* Each line comes from C, so that no collection can fall between reading an address and printing it. *)
external print_addresses : 'a array -> unit = "shop_print_addresses"
external keep_in_c : 'a -> unit = "shop_keep"
external with_c_local : (unit -> unit) -> unit = "shop_with_local"
external poke : 'a -> int -> 'b -> unit = "shop_poke" [@@noalloc]
external poke_address : 'a -> int -> int -> unit = "shop_poke_address" [@@noalloc]

(* The tags tell these apart from all else in the heap. *)
type item =
  | Gone
  | Tag0 of int | Tag1 of int | Tag2 of int | Tag3 of int | Tag4 of int | Tag5 of int | Tag6 of int
  | Item of { id : int; mutable stock : int; label : string; mutable next : item }
  | Padding of int * int * int * int
  | Local of int * string * int * int * int

exception Sold_out
exception Recalled of int * string

let items = Array.make 1000 Gone
let padding = Array.make 8000 Gone
let zoo = ref [||]
let item id = Item { id; stock = 10 * id; label = "item " ^ string_of_int id; next = Gone }

(* Padding of the same size lies between the items, so that dropping it leaves the heap sparse. *)
let make first step =
  for index = 0 to (Array.length items - first - 1) / step do
    let id = first + (index * step) in
    items.(id) <- item id;
    for n = 0 to 7 do padding.((8 * id) + n) <- Padding (id, n, n, n) done
  done

let[@inline never] discount rate =
  let discounted price = price * rate / 100 in
  Sys.opaque_identity discounted

let[@inline never] surcharge rate =
  let surcharged price count = (price + rate) * count in
  Sys.opaque_identity surcharged

let[@inline never] parity zero =
  let rec even n = if n = zero then true else odd (n - 1) and odd n = if n = zero then false else even (n - 1) in
  snd (Sys.opaque_identity (even, odd))

let make_zoo n =
  let weak = Weak.create 1 in
  let text = "caf\xc3\xa9 " ^ string_of_int n in
  Weak.set weak 0 (Some text);
  zoo :=
    Obj.
      [| repr text; repr (float n +. 0.5); repr (Array.make 3 (float n)); repr (Int64.of_int (-n));
         repr (discount n); repr (surcharge n); repr Sold_out; repr (Recalled (n, text)); repr (Failure text);
         repr (n, text, None); repr (Array.make 5000 n); repr "constant"; repr weak; repr (lazy (n + 1));
         repr (object method n = n end); repr (parity n) |]

module Strings = Map.Make (String)

(* Works the allocator, the barrier, the runtime's C code and every collector. *)
let work keys rounds =
  let table = Hashtbl.create 16 and map = ref Strings.empty in
  for round = 1 to rounds do
    let key = string_of_int (round * 7919 mod keys) in
    let numbers = List.init (round mod 40) (fun n -> (n, Some (float n *. 1.5), key)) in
    Hashtbl.replace table key (Array.of_list numbers, parity round);
    map := Strings.add key (Array.make (round mod 300) key) !map;
    if round mod 64 = 0 then ignore (Marshal.from_string (Marshal.to_string numbers []) 0);
    try if round mod 16 = 0 then raise (Recalled (round, key)) with Recalled _ -> ()
  done

let busy = Atomic.make false
let joins = ref []
let start spawn job = joins := spawn job :: !joins

let thread job =
  let thread = Thread.create job () in
  fun () -> Thread.join thread

let toil () = while Atomic.get busy do work 61 2000 done

(* Waits in a blocking call, with a value that only its own stack holds. *)
let[@inline never] doze ready n =
  let local = Sys.opaque_identity (Local (n, "dozing " ^ string_of_int n, n, n, n)) in
  Atomic.incr ready;
  Unix.sleep 3600;
  ignore (Sys.opaque_identity local)

(* Gives [job] to each of [count] new threads or domains, which then sleep. *)
let sleepers spawn count job =
  let ready = Atomic.make 0 in
  for n = 0 to count - 1 do
    let (_ : unit -> unit) = spawn (fun () -> while Atomic.get ready < n do Unix.sleepf 0.001 done; job n; doze ready n) in
    ()
  done;
  while Atomic.get ready < count do Unix.sleepf 0.001 done

(* Each value leads back to its key, which is the case that ephemerons exist for. *)
let keys = Array.make 10 None
let ephemerons = Array.init 10 (fun _ -> Obj.Ephemeron.create 1)

let[@inline never] associate index ephemeron =
  let key = Bytes.create 100_000 in
  keys.(index) <- Some key;
  Obj.Ephemeron.set_key ephemeron 0 (Obj.repr key);
  Obj.Ephemeron.set_data ephemeron (Obj.repr (key, index))

let[@inline never] restock id stock = match items.(id) with Item it -> it.stock <- stock | _ -> ()

let rec obey = function
  | [ "addresses" ] -> print_addresses items
  | [ "zoo" ] -> print_addresses !zoo
  | [ "census" ] ->
      Gc.full_major ();
      let { Gc.live_blocks; live_words; _ } = Gc.stat () in
      Printf.printf "%d %d\n%!" live_blocks (8 * live_words)
  | [ "associated" ] -> print_addresses (Array.map (fun it -> Option.value (Obj.Ephemeron.get_data it) ~default:(Obj.repr 0)) ephemerons)
  | "elsewhere" :: order -> Parallel.spawn (fun () -> obey order) ()
  | [ "nest" ] -> with_c_local (fun () -> Parallel.suspend (Local (0, "suspended " ^ "fiber", 0, 0, Random.int 1)); serve ())
  | order ->
      (match order with
      | [ "make" ] -> make 0 1
      | [ "make"; count ] -> let count = int_of_string count in sleepers Parallel.spawn count (fun n -> make n count)
      | [ "threads"; count ] -> sleepers thread (int_of_string count) ignore
      | [ "drop"; step ] -> Array.iteri (fun id _ -> if id mod int_of_string step = 0 then items.(id) <- Gone) items
      | [ "stock"; "zoo" ] -> make_zoo (Array.length Sys.argv + 41)
      | [ "associate" ] -> Array.iteri associate ephemerons
      | [ "forget"; count ] -> Array.fill keys 0 (int_of_string count) None
      | [ "thin" ] -> Array.fill padding 0 (Array.length padding) Gone
      | [ "minor" ] -> Gc.minor ()
      | [ "major" ] -> Gc.major (); Gc.major (); Gc.major ()
      | [ "compact" ] -> Gc.compact ()
      | [ "work"; rounds ] -> work 3001 (int_of_string rounds)
      | [ "toil" ] -> Atomic.set busy true; start Parallel.spawn toil
      | [ "toil"; "thread" ] -> Atomic.set busy true; start thread toil
      | [ "rest" ] -> Atomic.set busy false; List.iter (fun join -> join ()) !joins; joins := []
      | [ "restock"; id; stock ] -> restock (int_of_string id) (int_of_string stock)
      | [ "keep" ] -> keep_in_c (Local (1, "kept in " ^ "C", 1, 1, Random.int 1))
      | [ "unbarred"; id ] -> poke items.(int_of_string id) 3 (item 0)
      | [ "poke"; id; field; address ] ->
          poke_address items.(int_of_string id) (int_of_string field) (int_of_string address)
      | _ -> failwith ("no such order: " ^ String.concat " " order));
      print_endline "done"

and serve () =
  print_endline ("ready " ^ Sys.ocaml_version);
  try
    while true do obey (String.split_on_char ' ' (read_line ())) done
  with End_of_file -> Unix._exit 0

(* The program compacts only when it is told to. *)
let () = Gc.set { (Gc.get ()) with max_overhead = 1_000_000 }; serve ()
