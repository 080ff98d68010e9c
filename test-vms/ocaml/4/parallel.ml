(* OCaml 4 has threads in place of domains and fibers. *)

(* Gives the function that waits for the job. *)
let spawn job =
  let thread = Thread.create job () in
  fun () -> Thread.join thread

let suspended = ref (Obj.repr ())
let suspend value = suspended := Obj.repr value
