"""The office of an evening school."""

from typing import Any, Literal

from .world import DECLINES, Task, World, pick

STUDENTS = {
    "hana": {"student_id": "S-2093", "level": "beginner"},
    "diego": {"student_id": "S-5718", "level": "advanced"},
    "femi": {"student_id": "S-8346", "level": "intermediate"},
}
BALANCES = {
    "s-2093": {"euros_owed": 85},
    "s-5718": {"euros_owed": 240},
    "s-8346": {"euros_owed": 0},
}
SUBJECTS = {"pottery": {"course": "C14"}, "spanish": {"course": "C27"}, "guitar": {"course": "C63"}}
COURSES = {
    "c14": {"teacher": "Novak", "day": "Tuesday", "free_places": 6},
    "c27": {"teacher": "Ruiz", "day": "Thursday", "free_places": 11},
    "c63": {"teacher": "Baptiste", "day": "Monday", "free_places": 2},
}


def find_student(first_name: str) -> Any:
    """Find a student's id and level."""
    return pick(STUDENTS, first_name, "student")


def get_balance(student_id: str) -> Any:
    """Get the fees that a student owes."""
    return pick(BALANCES, student_id, "student")


def find_course(subject: str) -> Any:
    """Find the code of the course on a subject."""
    return pick(SUBJECTS, subject, "subject")


def get_course(course: str) -> Any:
    """Get a course's teacher, day and free places."""
    return pick(COURSES, course, "course")


def enrol(student_id: str, course: str) -> Any:
    """Enrol a student in a course."""
    pick(BALANCES, student_id, "student")
    pick(COURSES, course, "course")
    return "Enrolled."


def send_reminder(student_id: str, by: Literal["email", "sms"]) -> Any:
    """Remind a student of unpaid fees."""
    pick(BALANCES, student_id, "student")
    return "Sent."


WORLD = World(
    "You work in the office of an evening school.",
    [find_student, get_balance, find_course, get_course],
    [enrol, send_reminder],
    [
        Task("none", "That's all for today, bye."),
        Task("none", "How many months are there in a year?", ("12|twelve",)),
        Task("one", "Who teaches C27?", ("Ruiz",)),
        Task("one", "What level is Femi at?", ("intermediate",)),
        Task("parallel", "On which days are C14 and C63?", ("Tuesdays?", "Mondays?")),
        Task("parallel", "Give me Diego's level and the teacher of C14.", ("advanced", "Novak")),
        Task("dependent", "How much does Hana still owe?", ("85",)),
        Task("dependent", "Which day is the Spanish class on?", ("Thursdays?",)),
        Task("write", "Put S-8346 down for C63.", (), (("enrol", "s-8346", "c63"),)),
        Task(
            "write",
            "Email Diego a reminder about his fees.",
            (),
            (("send_reminder", "s-5718", "email"),),
        ),
        Task("missing", "Enrol S-2093 in the welding course.", (DECLINES,)),
        Task("follow-up", "And in C14?", ("6|six",), after=("How many places are free in C27?",)),
        Task("recall", "What did my first message say?", ("C27",), after=("Who teaches C27?",)),
        Task("recall", "Whom did we talk about before?", (DECLINES,)),
    ],
)
